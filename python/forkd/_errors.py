"""The exception tree."""

import errno
import os
from typing import Any
from urllib.error import URLError

from forkd._results import CommandResult, EvalResult

_MAX_QUOTED_BODY = 300
_MAX_QUOTED_STDERR = 1000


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


class LocalPermissionError(LocalFileError, PermissionError):
    """A file on this machine may not be used so."""


class LocalIsADirectoryError(LocalFileError, IsADirectoryError):
    """A path on this machine is a directory."""


class LocalNotADirectoryError(LocalFileError, NotADirectoryError):
    """A part of a path on this machine is not a directory."""


class LocalFileExistsError(LocalFileError, FileExistsError):
    """A file on this machine is in the way."""


class NotTextError(ForkdError, UnicodeError):
    """A guest's file is not text in the encoding that was asked for."""


class ArchiveError(ForkdError):
    """A directory that a guest sent is damaged, or tries to leave its target."""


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


class CommandError(ForkdError, RuntimeError):
    """A command that was run with `check=True` did not exit with 0. `result` has its output."""

    def __init__(self, result: CommandResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        ending = "timed out" if result.timed_out else f"exited with {result.exit_code}"
        said = result.stderr.strip()[-_MAX_QUOTED_STDERR:]
        return f"the command {ending}: {said}" if said else f"the command {ending}"


class EvalError(ForkdError, RuntimeError):
    """The code given to `eval` raised or ran out of time. `result` is the whole reply."""

    def __init__(self, result: EvalResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"forkd eval: {self.result.error}"


class TransferError(ForkdError, TypeError):
    """A function, an argument or a value cannot go between this machine and the guest."""


class GuestTracebackError(ForkdError):
    """The `__cause__` of an exception that a function raised in a guest. It has that traceback."""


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
    """The host has no space for what was written."""


class RolledBackError(ControllerError):
    """The guest was rewound while the request ran."""


class InternalError(ControllerError):
    """The daemon failed in some other way."""


class GuestFileNotFoundError(NotFoundError, FileNotFoundError):
    """The sandbox exists, and the file in it does not."""

    errno = errno.ENOENT


class GuestOSError(ControllerError, OSError):
    """An operation on a guest's or a volume's file failed, with this machine's `errno` for it."""

    def __init__(self, status: int, body: Any, url: str) -> None:
        super().__init__(status, body, url)
        self.errno = getattr(errno, body["errno"], errno.EIO)
        self.strerror = os.strerror(self.errno)


class GuestPathError(GuestOSError, InvalidRequestError):
    """The path cannot be used so."""


class GuestPermissionError(GuestPathError, PermissionError):
    """The user may not do that to the file."""


class GuestIsADirectoryError(GuestPathError, IsADirectoryError):
    """The path is a directory."""


class GuestNotADirectoryError(GuestPathError, NotADirectoryError):
    """The path, or a part of it, is not a directory."""


class GuestFileConflictError(GuestOSError, ConflictError):
    """The file is busy, or the directory is not empty."""


class GuestFileExistsError(GuestFileConflictError, FileExistsError):
    """A file is in the way."""


class GuestDiskFullError(GuestOSError, DiskFullError):
    """The file system is full."""


_CLASS_OF_ERRNO: dict[str | None, type[ControllerError]] = {
    "ENOENT": GuestFileNotFoundError,
    "EISDIR": GuestIsADirectoryError,
    "ENOTDIR": GuestNotADirectoryError,
    "EEXIST": GuestFileExistsError,
    **dict.fromkeys(["EACCES", "EPERM"], GuestPermissionError),
    **dict.fromkeys(["EROFS", "ELOOP", "ENAMETOOLONG"], GuestPathError),
    **dict.fromkeys(["ENOTEMPTY", "EBUSY", "ETXTBSY"], GuestFileConflictError),
    **dict.fromkeys(["ENOSPC", "EDQUOT"], GuestDiskFullError),
}
_LOCAL_CLASS_OF: dict[type[OSError], type[LocalFileError]] = {
    FileNotFoundError: LocalFileNotFoundError,
    PermissionError: LocalPermissionError,
    IsADirectoryError: LocalIsADirectoryError,
    NotADirectoryError: LocalNotADirectoryError,
    FileExistsError: LocalFileExistsError,
}
# With the status that REST gives it.
_CLASS_OF_CODE: dict[str | None, tuple[type[ControllerError], int]] = {
    "invalid": (InvalidRequestError, 400),
    "unauthorized": (UnauthorizedError, 401),
    "forbidden": (ForbiddenError, 403),
    "not_found": (NotFoundError, 404),
    "conflict": (ConflictError, 409),
    "too_large": (TooLargeError, 413),
    "unsupported": (UnsupportedError, 400),
    "unavailable": (UnavailableError, 503),
    "over_quota": (OverQuotaError, 429),
    "disk_full": (DiskFullError, 507),
    "rolled_back": (RolledBackError, 409),
    "internal": (InternalError, 500),
}


def refusal(status: int | None, body: Any, url: str) -> ControllerError:
    """Make the exception for a failure. One within a stream has no status of its own."""
    kind, usual_status = _CLASS_OF_CODE.get(_text_field(body, "code"), (ControllerError, 500))
    return _CLASS_OF_ERRNO.get(_text_field(body, "errno"), kind)(status or usual_status, body, url)


def local_failure(error: OSError, path: str) -> LocalFileError:
    """Make our exception of the same kind as the system's."""
    kind = _LOCAL_CLASS_OF.get(type(error), LocalFileError)
    return kind(error.errno, error.strerror or str(error), path)


def _text_field(body: Any, name: str) -> str | None:
    value = body.get(name) if isinstance(body, dict) else None
    return value if isinstance(value, str) else None
