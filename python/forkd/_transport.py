"""Sends a Call over HTTP and waits for its reply, on connections that the process shares."""

from __future__ import annotations

import os
import socket
import ssl
from collections import deque
from collections.abc import Callable
from functools import cache
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from forkd._endpoint import Endpoint, is_loopback
from forkd._errors import DaemonConnectionError, DaemonTimeoutError, UsageError
from forkd._version import __version__
from forkd._wire import Call, Reply

_MAX_IDLE_CONNECTIONS = 128
# An idle connection is dropped well before the daemon drops it, so that the two never cross.
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=30)
# Calls without a time limit still end when the daemon's host vanishes.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE")
    if hasattr(socket, name)
]


class NotConnectedError(DaemonConnectionError):
    """No connection was made, so the request can safely be sent again."""


class _Pool:
    """Lends each connection to one thread at a time.

    httpx's own pool polls all its connections under a lock for every request, which is
    slow with a large group of sandboxes.
    """

    def __init__(self, url: str, ca_cert: str | None) -> None:
        parts = urlsplit(url)
        self._tls = _tls_context(parts.scheme, ca_cert)
        self._proxy = _proxy_for(parts.scheme, parts.hostname or "")
        self._idle: deque[httpx.HTTPTransport] = deque()

    def exchange(
        self, request: httpx.Request, download: Callable[[bytes], object] | None
    ) -> tuple[int, bytes]:
        """Return the reply's status, and its content unless `download` took that."""
        connection, content = self._take(), b""
        try:
            response = connection.handle_request(request)
            if download and response.is_success:
                for chunk in response.iter_bytes():
                    download(chunk)
            else:
                content = response.read()
        except BaseException:
            connection.close()  # which tells the daemon to give the call up
            raise
        if len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()
        return response.status_code, content

    def _take(self) -> httpx.HTTPTransport:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        try:
            return httpx.HTTPTransport(
                self._tls, limits=_ONE_CONNECTION, proxy=self._proxy, socket_options=_KEEPALIVE
            )
        except (ImportError, ValueError) as error:
            raise UsageError(f"the proxy in the environment cannot be used: {error}") from error


_pool_for = cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool_for.cache_clear)


def send(endpoint: Endpoint, call: Call[Reply], patience: float | None) -> Reply:
    """`patience` is how long the daemon may take to connect, and to answer a short call."""
    url = endpoint.url + call.path
    headers = {"User-Agent": f"forkd-python/{__version__}"}
    if endpoint.token:
        headers["Authorization"] = f"Bearer {endpoint.token}"
    if call.content_type:
        headers["Content-Type"] = call.content_type
    timeout = httpx.Timeout(None if call.long else patience, connect=patience).as_dict()
    daemon = f"the daemon at {endpoint.url}"
    try:
        request = httpx.Request(
            call.method,
            url,
            headers=headers,
            content=call.encode(),
            extensions={"timeout": timeout},
        )
        pool = _pool_for(endpoint.url, endpoint.ca_cert)
        status, content = pool.exchange(request, call.download)
    except httpx.InvalidURL as error:
        raise UsageError(f"{url!r:.200} is not a URL: {error}") from error
    except httpx.TimeoutException as error:
        raise DaemonTimeoutError(f"{daemon} did not answer in time") from error
    except httpx.ConnectError as error:
        raise NotConnectedError(f"{daemon} cannot be reached: {error}") from error
    except httpx.RequestError as error:
        raise DaemonConnectionError(f"the connection to {daemon} broke: {error}") from error
    return call.decode(status, content, url)


def _tls_context(scheme: str, ca_cert: str | None) -> ssl.SSLContext:
    if scheme == "http":
        # httpx wants one all the same. This one loads no certificates, and so trusts nobody.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_cert is None:
        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(ca_cert))
    except OSError as error:
        raise UsageError(f"FORKD_CA_CERT: cannot load {ca_cert}: {error}") from error


def _proxy_for(scheme: str, host: str) -> str | None:
    if is_loopback(host) or proxy_bypass(host):
        return None
    proxy = getproxies().get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
