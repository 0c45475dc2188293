"""Short calls over http.client, which takes a fraction of httpx's time for each."""

import http.client
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import httpx

from forkd._http import Request
from forkd._route import IDLE_SECS, KEEPALIVE, Route

# Making the default one takes a system call, and select() fails on a high descriptor.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class DirectConnection:
    """For a route with no proxy. It raises httpx's errors."""

    def __init__(self, route: Route, on_connect: Callable[[socket.socket], None]) -> None:
        self._route, self._on_connect = route, on_connect
        self._http = (
            http.client.HTTPSConnection(route.address, context=route.tls)
            if route.is_secure
            else http.client.HTTPConnection(route.address)
        )
        self._used_at = 0.0

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def exchange(self, request: Request) -> tuple[int, bytes]:
        if not self._is_open():
            self._connect(request.connect_secs)
        target = request.url[len(self._route.origin) :]
        try:
            self._http.sock.settimeout(request.silence_secs)
            # A daemon that refuses a large body answers, and hangs up on the rest.
            with suppress(ConnectionError):
                self._http.request(request.method, target, request.content or None, request.headers)
            response = self._http.getresponse()
            return response.status, response.read()
        except (http.client.InvalidURL, UnicodeEncodeError) as error:
            raise httpx.InvalidURL(str(error)) from error
        except TimeoutError as error:
            raise httpx.ReadTimeout(str(error)) from error
        except (OSError, http.client.HTTPException) as error:
            raise httpx.ReadError(str(error) or type(error).__name__) from error
        finally:
            self._used_at = time.monotonic()

    def _is_open(self) -> bool:
        if self._http.sock is None or time.monotonic() - self._used_at > IDLE_SECS:
            return False
        with _Selector() as selector:  # an idle connection can be read only once it is closed
            selector.register(self._http.sock, selectors.EVENT_READ)
            return not selector.select(0)

    def _connect(self, patience: float | None) -> None:
        self._http.close()
        self._http.timeout = patience
        try:
            self._http.connect()
            for option in KEEPALIVE:
                self._http.sock.setsockopt(*option)
        except TimeoutError as error:
            raise httpx.ConnectTimeout(str(error)) from error
        except (OSError, UnicodeError) as error:
            raise httpx.ConnectError(str(error)) from error
        self._on_connect(self._http.sock)
