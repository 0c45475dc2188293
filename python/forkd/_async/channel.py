"""A websocket to the daemon, with this package's errors."""

import json

from typing_extensions import Self

from forkd._asyncio.concurrency import interruptible
from forkd._asyncio.network import WebSocket
from forkd._endpoint import Endpoint
from forkd._errors import (
    ControllerError,
    DaemonConnectionError,
    DaemonTimeoutError,
    NotConnectedError,
    UsageError,
)
from forkd._route import headers_for, route_to
from forkd._wire import Call, Json, decode_message


class AsyncChannel:
    def __init__(self, endpoint: Endpoint, path: str) -> None:
        self._endpoint = endpoint
        self._path = path
        self._socket = WebSocket()
        self.url = endpoint.url + path

    async def open(self, patience: float | None) -> Self:
        # Only those who stream pay for importing websockets.
        from websockets.exceptions import InvalidProxy, InvalidStatus, WebSocketException

        daemon = f"the daemon at {self._endpoint.url}"
        options = route_to(self._endpoint).websocket_options()
        options.update(additional_headers=headers_for(self._endpoint), open_timeout=patience)
        try:
            await self._socket.open("ws" + self.url[len("http") :], options)
        except InvalidStatus as error:
            status, body = error.response.status_code, bytes(error.response.body or b"")
            Call[None]("GET", self._path).decode(status, body, self.url)
            raise ControllerError(status, body.decode(errors="replace"), self.url) from None
        except (ImportError, InvalidProxy) as error:
            raise UsageError(f"the proxy in the environment cannot be used: {error}") from error
        except TimeoutError as error:
            raise DaemonTimeoutError(f"{daemon} did not answer in time") from error
        except (OSError, EOFError, WebSocketException) as error:
            raise NotConnectedError(f"{daemon} cannot be reached: {error}") from error
        return self

    async def send(self, message: Json) -> None:
        """A broken connection shows in `receive`, after all that came before the break."""
        from websockets.exceptions import ConnectionClosed

        with interruptible(self.close):
            try:
                await self._socket.send(json.dumps(message))
            except ConnectionClosed:
                return

    async def receive(self, timeout: float | None) -> Json | bytes | None:
        """The next message, or None after `timeout`. An error message is raised."""
        from websockets.exceptions import ConnectionClosed

        with interruptible(self.close):
            try:
                message = await self._socket.receive(timeout)
            except ConnectionClosed as error:
                daemon = f"the daemon at {self._endpoint.url}"
                raise DaemonConnectionError(f"the connection to {daemon} broke: {error}") from error
        return decode_message(message, self.url) if isinstance(message, str) else message

    def close(self) -> None:
        self._socket.abort()
