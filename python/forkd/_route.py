"""How a daemon is reached: TLS, proxy and headers, the same for HTTP and websockets."""

import os
import socket
import ssl
from functools import cache
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from forkd._endpoint import Endpoint, is_loopback
from forkd._errors import UsageError
from forkd._version import __version__

# Calls without a time limit still end when the daemon's host vanishes.
KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE")
    if hasattr(socket, name)
]
# An idle connection is dropped well before the daemon drops it, so that the two never cross.
IDLE_SECS = 30
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=IDLE_SECS)
_MAX_MESSAGE_BYTES = 4 << 20
_MAX_QUEUED_MESSAGES = 4


class Route:
    def __init__(self, url: str, ca_cert: str | None) -> None:
        parts = urlsplit(url)
        self.address = parts.netloc
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.is_secure = parts.scheme == "https"
        self.tls = _tls_context(self.is_secure, ca_cert)
        self.proxy = _proxy_for(parts.scheme, parts.hostname or "")

    def http_options(self) -> dict[str, Any]:
        return {
            "verify": self.tls,
            "proxy": self.proxy,
            "limits": _ONE_CONNECTION,
            "socket_options": KEEPALIVE,
        }

    def websocket_options(self) -> dict[str, Any]:
        return {
            "ssl": self.tls if self.is_secure else None,
            "proxy": self.proxy,
            "compression": None,
            # The answer to a ping or a close would queue behind output that is not yet taken.
            "ping_interval": None,
            "close_timeout": 0,
            "max_size": _MAX_MESSAGE_BYTES,
            "max_queue": _MAX_QUEUED_MESSAGES,
            "user_agent_header": None,
        }


_route_for = cache(Route)


def route_to(endpoint: Endpoint) -> Route:
    return _route_for(endpoint.url, endpoint.ca_cert)


def headers_for(endpoint: Endpoint) -> dict[str, str]:
    headers = {"User-Agent": f"forkd-python/{__version__}"}
    if endpoint.token:
        headers["Authorization"] = f"Bearer {endpoint.token}"
    return headers


def _tls_context(is_secure: bool, ca_cert: str | None) -> ssl.SSLContext:
    if not is_secure:
        # httpx wants one all the same. This one loads no certificates, and so trusts nobody.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_cert is None:
        context = httpx.create_ssl_context()  # certifi's, since Python on macOS may have no others
        context.load_default_certs()
        return context
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(ca_cert))
    except OSError as error:
        raise UsageError(f"FORKD_CA_CERT: cannot load {ca_cert}: {error}") from error


def _proxy_for(scheme: str, host: str) -> str | None:
    if is_loopback(host) or proxy_bypass(host):
        return None
    proxy = getproxies().get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
