"""HTTP connections and websockets on the running event loop."""

import asyncio
import os
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import httpx

from forkd._http import Request
from forkd._route import KEEPALIVE, Route


class Connection:
    aborted = False

    def __init__(self, route: Route) -> None:
        self._transport = httpx.AsyncHTTPTransport(**route.http_options())
        self._owner_pid = os.getpid()

    async def exchange(self, request: Request) -> tuple[int, bytes]:
        response = await self.request(request)
        return response.status_code, await response.aread()

    async def request(self, request: Request) -> httpx.Response:
        return await self._transport.handle_async_request(request.for_httpx())

    def abort(self) -> None:
        """Cancellation does this."""

    async def aclose(self) -> None:
        # A child of os.fork() shares the socket, and would end it for its parent too.
        if self._owner_pid == os.getpid():
            await self._transport.aclose()


class _Pool:
    """A connection belongs to the loop that made it."""

    def __init__(self) -> None:
        self.idle: defaultdict[Route, deque[Connection]] = defaultdict(deque)
        self.closer = self._close_with_the_loop()

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        # A loop has no hook for its end, but that it closes the generators that began on it.
        try:
            yield
        finally:
            for connections in list(self.idle.values()):
                while connections:
                    await connections.pop().aclose()


_pool_of: dict[asyncio.AbstractEventLoop, _Pool] = {}
_pools_of_the_parent: list[_Pool] = []


async def idle_connections(route: Route) -> deque[Connection]:
    loop = asyncio.get_running_loop()
    if loop not in _pool_of:
        for closed in [other for other in list(_pool_of) if other.is_closed()]:
            _pool_of.pop(closed, None)
        _pool_of[loop] = _Pool()
        await anext(_pool_of[loop].closer)
    return _pool_of[loop].idle[route]


def _leave_to_the_parent() -> None:
    _pools_of_the_parent.extend(_pool_of.values())  # collecting them would close them
    _pool_of.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)


class WebSocket:
    async def open(self, url: str, options: dict[str, Any]) -> None:
        from websockets.asyncio.client import connect

        self._owner_pid = os.getpid()
        try:
            self._connection = await connect(url, **options)
        except asyncio.TimeoutError as error:  # a class of its own in Python 3.10
            raise TimeoutError(str(error)) from error
        connected = self._connection.transport.get_extra_info("socket")
        with suppress(OSError, AttributeError):  # it has been closed already
            for option in KEEPALIVE:
                connected.setsockopt(*option)

    async def send(self, text: str) -> None:
        await self._connection.send(text)

    async def receive(self, timeout: float | None) -> str | bytes | None:
        try:
            return await asyncio.wait_for(self._connection.recv(), timeout)
        except asyncio.TimeoutError:
            return None

    def abort(self) -> None:
        if self._owner_pid == os.getpid():
            with suppress(RuntimeError):  # its loop has been closed
                self._connection.transport.abort()
