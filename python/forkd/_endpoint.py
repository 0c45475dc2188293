"""A daemon's address, and the token and certificate that go with it."""

import os
import sys
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from forkd._errors import UsageError

DEFAULT_URL = "http://127.0.0.1:8889"


def setting(name: str, given: str | None = None) -> str | None:
    """An argument, or else a variable. Blank is unset."""
    return (given or os.environ.get(name, "")).strip() or None


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str | None = field(default=None, repr=False)
    ca_cert: str | None = None
    # Whether this is the daemon of our own data directory, which `forkd setup` prepares.
    owned: bool = False

    def __post_init__(self) -> None:
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise UsageError("the token must be one line of ASCII text")


def named_endpoint(url: str, token: str | None) -> Endpoint:
    """The daemon at `url`. The data directory's token is sent to no other host."""
    host = _host_of(url)
    if token is None and is_loopback(host):
        token = _data_directory_token()
    return Endpoint(url.rstrip("/"), token, setting("FORKD_CA_CERT"))


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_token(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace").strip()


def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_plain = not (parts.query or parts.fragment or parts.username)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return parts.hostname
    except ValueError:  # a bad port or IPv6 address
        pass
    raise UsageError(f"the daemon's URL {url!r} is not like {DEFAULT_URL}")


def _data_directory_token() -> str | None:
    try:
        return read_token(_data_directory() / "token")
    except (OSError, RuntimeError):  # without one, the daemon says what is missing
        return None


def _data_directory() -> Path:
    if given := setting("FORKD_DATA_DIR"):
        return Path(given).expanduser()
    if sys.platform == "linux" and os.geteuid() == 0:
        return Path("/var/lib/forkd")
    base = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".local" / "share") / "forkd"
