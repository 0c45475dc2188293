"""Fork isolated microVMs from a warm parent, and run code in them."""

from importlib import import_module
from typing import TYPE_CHECKING

from forkd import sandbox as sandbox
from forkd._attempts import Attempt, Exploration
from forkd._calls import BranchMode
from forkd._errors import (
    ArchiveError,
    CommandError,
    ConflictError,
    ControllerError,
    DaemonConnectionError,
    DaemonTimeoutError,
    DiskFullError,
    EvalError,
    ForbiddenError,
    ForkdError,
    GapError,
    GuestFileNotFoundError,
    InternalError,
    InvalidRequestError,
    LocalFileError,
    NotFoundError,
    NotTextError,
    OverQuotaError,
    RolledBackError,
    SetupError,
    StdinClosedError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    UnsupportedError,
    UsageError,
    WaitTimeoutError,
)
from forkd._options import BuildOptions, Mount, NetworkPolicy, Secret, SpawnOptions
from forkd._records import (
    Change,
    Denial,
    Event,
    FileEvent,
    FileInfo,
    HistoryEntry,
    OutboxItem,
    Port,
    ProcessInfo,
    SandboxInfo,
    VolumeInfo,
)
from forkd._results import Chunk, CommandResult, EvalResult, Output
from forkd._sync.commands import Commands
from forkd._sync.feed import Feed
from forkd._sync.files import Files
from forkd._sync.outbox import Outbox
from forkd._sync.ports import Ports
from forkd._sync.process import Evaluation, Process
from forkd._sync.process_group import ProcessGroup
from forkd._sync.sandbox import Sandbox, SandboxGroup
from forkd._sync.snapshot import Snapshot
from forkd._sync.volume import Volume
from forkd._version import __version__
from forkd.controller import Controller

if TYPE_CHECKING:
    from forkd._async.commands import AsyncCommands
    from forkd._async.feed import AsyncFeed
    from forkd._async.files import AsyncFiles
    from forkd._async.outbox import AsyncOutbox
    from forkd._async.ports import AsyncPorts
    from forkd._async.process import AsyncEvaluation, AsyncProcess
    from forkd._async.process_group import AsyncProcessGroup
    from forkd._async.sandbox import AsyncSandbox, AsyncSandboxGroup
    from forkd._async.snapshot import AsyncSnapshot
    from forkd._async.volume import AsyncVolume
else:

    def __getattr__(name):
        """Only those who use an async class pay for importing asyncio."""
        if name not in __all__:
            raise AttributeError(f"module 'forkd' has no attribute {name!r}")
        twin = globals()[name.removeprefix("Async")]
        return getattr(import_module(twin.__module__.replace("_sync", "_async")), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "ArchiveError",
    "AsyncCommands",
    "AsyncEvaluation",
    "AsyncFeed",
    "AsyncFiles",
    "AsyncOutbox",
    "AsyncPorts",
    "AsyncProcess",
    "AsyncProcessGroup",
    "AsyncSandbox",
    "AsyncSandboxGroup",
    "AsyncSnapshot",
    "AsyncVolume",
    "Attempt",
    "BranchMode",
    "BuildOptions",
    "Change",
    "Chunk",
    "CommandError",
    "CommandResult",
    "Commands",
    "ConflictError",
    "Controller",
    "ControllerError",
    "DaemonConnectionError",
    "DaemonTimeoutError",
    "Denial",
    "DiskFullError",
    "EvalError",
    "EvalResult",
    "Evaluation",
    "Event",
    "Exploration",
    "Feed",
    "FileEvent",
    "FileInfo",
    "Files",
    "ForbiddenError",
    "ForkdError",
    "GapError",
    "GuestFileNotFoundError",
    "HistoryEntry",
    "InternalError",
    "InvalidRequestError",
    "LocalFileError",
    "Mount",
    "NetworkPolicy",
    "NotFoundError",
    "NotTextError",
    "Outbox",
    "OutboxItem",
    "Output",
    "OverQuotaError",
    "Port",
    "Ports",
    "Process",
    "ProcessGroup",
    "ProcessInfo",
    "RolledBackError",
    "Sandbox",
    "SandboxGroup",
    "SandboxInfo",
    "Secret",
    "SetupError",
    "Snapshot",
    "SpawnOptions",
    "StdinClosedError",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "UnsupportedError",
    "UsageError",
    "Volume",
    "VolumeInfo",
    "WaitTimeoutError",
    "__version__",
]
