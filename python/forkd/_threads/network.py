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

from forkd._route import KEEPALIVE, Route


class Connection:
    def __init__(self, route: Route) -> None:
        self._transport = httpx.HTTPTransport(**route.http_options())
        self._socket: socket.socket | None = None
        self.aborted = False
        self._owner_pid = os.getpid()

    def request(self, request: httpx.Request) -> httpx.Response:
        request.extensions["trace"] = self._note_socket
        return self._transport.handle_request(request)

    def abort(self) -> None:
        self.aborted = True
        # A child of os.fork() shares the socket, and would end it for its parent too.
        if self._socket and self._owner_pid == os.getpid():
            with suppress(OSError):
                # SSLSocket's own would take TLS away under the thread that reads.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()  # closing alone tells the daemon nothing while such a child lives
        self._transport.close()

    def _note_socket(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details["return_value"].get_extra_info("socket")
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
