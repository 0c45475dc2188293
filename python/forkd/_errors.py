"""The exception tree."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any
from urllib.error import URLError

if TYPE_CHECKING:
    from forkd._results import EvalResult

_MAX_QUOTED_BODY = 300


class ForkdError(Exception):
    """The base of every error that this package raises."""


class UsageError(ForkdError, ValueError):
    """An argument or variable is wrong, and nothing was sent."""


class SetupError(ForkdError):
    """The local daemon could not be started, or its default snapshot could not be made."""


class LocalFileError(ForkdError, OSError):
    """A file on this machine could not be read or written."""


class LocalFileNotFoundError(LocalFileError, FileNotFoundError):
    """A file on this machine does not exist."""


class NotTextError(ForkdError, UnicodeError):
    """A guest's file is not text in the encoding that was asked for."""


class ArchiveError(ForkdError):
    """A folder that a guest sent is damaged, or tries to leave its target."""


class GapError(ForkdError):
    """Part of a stream is lost. Iterating over a process again carries on after the gap."""


class StdinClosedError(ForkdError, BrokenPipeError):
    """The process has ended or closed its input, and did not take all that was sent."""


class WaitTimeoutError(ForkdError, TimeoutError):
    """The time given to a wait has passed. What it waited for goes on."""


class DaemonConnectionError(ForkdError, URLError):
    """No daemon could be reached, or the connection to it broke."""

    def __str__(self) -> str:
        return str(self.reason)


class NotConnectedError(DaemonConnectionError):
    """No connection was made, so the request can safely be sent again."""


class ReplyLostError(DaemonConnectionError):
    """The connection broke, so the request may or may not have been carried out."""


class DaemonTimeoutError(DaemonConnectionError, TimeoutError):
    """The daemon stayed silent on a call that it should answer at once."""


class EvalError(ForkdError, RuntimeError):
    """The code given to `eval` raised or ran out of time. `result` is the whole reply."""

    def __init__(self, result: EvalResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"forkd eval: {self.result.error}"


class ControllerError(ForkdError, RuntimeError):
    """The daemon refused a request. `body` is its parsed JSON, or else its text."""

    def __init__(self, status: int, body: Any, url: str) -> None:
        super().__init__(status, body, url)
        self.status = status
        self.body = body
        self.url = url

    @property
    def code(self) -> str | None:
        """The daemon's name for this kind of failure, such as "not_found"."""
        return _text_field(self.body, "code")

    def __str__(self) -> str:
        message = _text_field(self.body, "error")
        if message is None:
            message = f"unexpected reply {self.body!r:.{_MAX_QUOTED_BODY}}"
        return f"{message} (HTTP {self.status} from {self.url})"


class InvalidRequestError(ControllerError):
    """The request is wrong and must be changed."""


class UnauthorizedError(ControllerError):
    """The token is missing or wrong."""


class ForbiddenError(ControllerError):
    """The token is right, and the request is not allowed all the same."""


class NotFoundError(ControllerError):
    """The sandbox or snapshot does not exist."""


class GuestFileNotFoundError(NotFoundError, FileNotFoundError):
    """The sandbox exists, and the file in it does not."""

    errno = errno.ENOENT


class ConflictError(ControllerError):
    """The present state of the sandbox or snapshot forbids the request."""

    @property
    def conflicts(self) -> dict[str, str]:
        """For a merge, the reason for each path that stands in its way."""
        return {each["path"]: each["reason"] for each in self.body.get("conflicts") or []}


class TooLargeError(ControllerError):
    """The request is past a size limit."""


class UnsupportedError(ControllerError):
    """The host or its backends cannot do what was asked."""


class UnavailableError(ControllerError):
    """The same request may succeed later."""


class OverQuotaError(ControllerError):
    """The tenant has all that it may, until it frees some."""


class DiskFullError(ControllerError):
    """The host has no room for what was written."""


class RolledBackError(ControllerError):
    """The guest was rewound while the request ran."""


class InternalError(ControllerError):
    """The daemon failed in some other way."""


_CLASS_OF_CODE: dict[str | None, type[ControllerError]] = {
    "invalid": InvalidRequestError,
    "unauthorized": UnauthorizedError,
    "forbidden": ForbiddenError,
    "not_found": NotFoundError,
    "conflict": ConflictError,
    "too_large": TooLargeError,
    "unsupported": UnsupportedError,
    "unavailable": UnavailableError,
    "over_quota": OverQuotaError,
    "disk_full": DiskFullError,
    "rolled_back": RolledBackError,
    "internal": InternalError,
}
_STATUS_OF_CODE: dict[str | None, int] = {
    "invalid": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "unsupported": 400,
    "unavailable": 503,
    "over_quota": 429,
    "disk_full": 507,
    "rolled_back": 409,
}


def refusal(status: int, body: Any, url: str) -> ControllerError:
    """Make the exception for a reply that is not a success."""
    return _CLASS_OF_CODE.get(_text_field(body, "code"), ControllerError)(status, body, url)


def late_refusal(body: Any, url: str) -> ControllerError:
    """Make the exception for an error within a stream, with the status that REST gives it."""
    return refusal(_STATUS_OF_CODE.get(_text_field(body, "code"), 500), body, url)


def _text_field(body: Any, name: str) -> str | None:
    value = body.get(name) if isinstance(body, dict) else None
    return value if isinstance(value, str) else None
