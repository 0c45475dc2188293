"""Blocking HTTP connections and websockets that another thread can break."""

import logging
import os
import socket
import sys
from collections import deque
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import httpx

from forkd._http import Request
from forkd._route import KEEPALIVE, Route
from forkd._threads.direct import DirectConnection


class Connection:
    """It is lent to one call at a time, and has a socket for each of the two libraries."""

    def __init__(self, route: Route) -> None:
        self._transport = httpx.HTTPTransport(**route.http_options())
        self._sockets: dict[str, socket.socket] = {}
        self._direct = None if route.proxy else DirectConnection(route, self._note_direct)
        self.aborted = False
        self._owner_pid = os.getpid()

    def exchange(self, request: Request) -> tuple[int, bytes]:
        if self._direct and isinstance(request.content, bytes):
            return self._direct.exchange(request)
        response = self.request(request)
        return response.status_code, response.read()

    def request(self, request: Request) -> httpx.Response:
        traced = request.for_httpx()
        traced.extensions["trace"] = self._note_traced
        return self._transport.handle_request(traced)

    def abort(self) -> None:
        self.aborted = True
        # A child of os.fork() shares the socket, and would end it for its parent too.
        for connected in list(self._sockets.values()) if self._owner_pid == os.getpid() else ():
            with suppress(OSError):
                # SSLSocket's own would take TLS away under the thread that reads.
                socket.socket.shutdown(connected, socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()  # closing alone tells the daemon nothing while such a child lives
        self._transport.close()
        if self._direct:
            self._direct.close()

    def _note_direct(self, connected: socket.socket) -> None:
        self._note("http.client", connected)

    def _note_traced(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._note("httpx", details["return_value"].get_extra_info("socket"))

    def _note(self, library: str, connected: socket.socket) -> None:
        self._sockets[library] = connected
        if self.aborted:
            self.abort()


@cache
def idle_connections(route: Route) -> deque[Connection]:
    return deque()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=idle_connections.cache_clear)


# The library's reader takes it for a fault of its own when data comes in just as we hang up.
LOG = logging.getLogger("forkd.websocket")
LOG.addFilter(lambda record: not (record.exc_info and record.exc_info[0] is EOFError))


class WebSocket:
    def open(self, url: str, options: dict[str, Any]) -> None:
        from websockets.sync.client import connect

        self._stack, self._owner_pid = ExitStack(), os.getpid()
        self._connection = self._stack.enter_context(connect(url, logger=LOG, **options))
        for option in KEEPALIVE:
            self._connection.socket.setsockopt(*option)

    def send(self, text: str) -> None:
        self._connection.send(text)

    def receive(self, timeout: float | None) -> str | bytes | None:
        try:
            return self._connection.recv(timeout)
        except TimeoutError:
            return None

    def abort(self) -> None:
        # Closing joins a thread, which can no longer run when the interpreter ends.
        if self._owner_pid == os.getpid() and not sys.is_finalizing():
            self._stack.close()
