"""Fork isolated microVMs from a warm parent, and run code in them."""

from forkd._calls import BranchMode, SpawnOptions
from forkd._commands import Commands
from forkd._errors import (
    ConflictError,
    ControllerError,
    DaemonConnectionError,
    DaemonTimeoutError,
    DiskFullError,
    EvalError,
    ForkdError,
    InternalError,
    InvalidRequestError,
    LocalFileError,
    NotFoundError,
    RolledBackError,
    SetupError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    UnsupportedError,
    UsageError,
)
from forkd._group import SandboxGroup
from forkd._results import CommandResult, EvalResult, SandboxInfo
from forkd._version import __version__
from forkd.controller import Controller
from forkd.sandbox import Sandbox

__all__ = [
    "BranchMode",
    "CommandResult",
    "Commands",
    "ConflictError",
    "Controller",
    "ControllerError",
    "DaemonConnectionError",
    "DaemonTimeoutError",
    "DiskFullError",
    "EvalError",
    "EvalResult",
    "ForkdError",
    "InternalError",
    "InvalidRequestError",
    "LocalFileError",
    "NotFoundError",
    "RolledBackError",
    "Sandbox",
    "SandboxGroup",
    "SandboxInfo",
    "SetupError",
    "SpawnOptions",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "UnsupportedError",
    "UsageError",
    "__version__",
]
