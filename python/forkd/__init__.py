"""Fork isolated microVMs from a warm parent, and run code in them."""

from importlib import import_module
from typing import TYPE_CHECKING

from forkd import sandbox as sandbox
from forkd._attempts import Attempt as Attempt, Exploration as Exploration
from forkd._calls import BranchMode as BranchMode
from forkd._errors import (
    ArchiveError as ArchiveError,
    CommandError as CommandError,
    ConflictError as ConflictError,
    ControllerError as ControllerError,
    DaemonConnectionError as DaemonConnectionError,
    DaemonTimeoutError as DaemonTimeoutError,
    DiskFullError as DiskFullError,
    EvalError as EvalError,
    ForbiddenError as ForbiddenError,
    ForkdError as ForkdError,
    GapError as GapError,
    GuestFileNotFoundError as GuestFileNotFoundError,
    GuestTracebackError as GuestTracebackError,
    InternalError as InternalError,
    InvalidRequestError as InvalidRequestError,
    LocalFileError as LocalFileError,
    NotFoundError as NotFoundError,
    NotTextError as NotTextError,
    OverQuotaError as OverQuotaError,
    RolledBackError as RolledBackError,
    SetupError as SetupError,
    StdinClosedError as StdinClosedError,
    TooLargeError as TooLargeError,
    TransferError as TransferError,
    UnauthorizedError as UnauthorizedError,
    UnavailableError as UnavailableError,
    UnsupportedError as UnsupportedError,
    UsageError as UsageError,
    WaitTimeoutError as WaitTimeoutError,
)
from forkd._options import (
    BuildOptions as BuildOptions,
    Mount as Mount,
    NetworkPolicy as NetworkPolicy,
    Secret as Secret,
    SpawnOptions as SpawnOptions,
)
from forkd._records import (
    Change as Change,
    Denial as Denial,
    Event as Event,
    FileEvent as FileEvent,
    FileInfo as FileInfo,
    HistoryEntry as HistoryEntry,
    OutboxItem as OutboxItem,
    Port as Port,
    ProcessInfo as ProcessInfo,
    SandboxInfo as SandboxInfo,
    VolumeInfo as VolumeInfo,
)
from forkd._results import (
    Chunk as Chunk,
    CommandResult as CommandResult,
    EvalResult as EvalResult,
    Output as Output,
)
from forkd._sync.commands import Commands as Commands
from forkd._sync.feed import Feed as Feed
from forkd._sync.files import Files as Files
from forkd._sync.outbox import Outbox as Outbox
from forkd._sync.ports import Ports as Ports
from forkd._sync.process import Evaluation as Evaluation, Process as Process
from forkd._sync.process_group import ProcessGroup as ProcessGroup
from forkd._sync.sandbox import Sandbox as Sandbox, SandboxGroup as SandboxGroup
from forkd._sync.shell import Shell as Shell
from forkd._sync.snapshot import Snapshot as Snapshot
from forkd._sync.volume import Volume as Volume
from forkd._version import __version__ as __version__
from forkd.controller import Controller as Controller

if TYPE_CHECKING:
    from forkd._async.commands import AsyncCommands as AsyncCommands
    from forkd._async.feed import AsyncFeed as AsyncFeed
    from forkd._async.files import AsyncFiles as AsyncFiles
    from forkd._async.outbox import AsyncOutbox as AsyncOutbox
    from forkd._async.ports import AsyncPorts as AsyncPorts
    from forkd._async.process import (
        AsyncEvaluation as AsyncEvaluation,
        AsyncProcess as AsyncProcess,
    )
    from forkd._async.process_group import AsyncProcessGroup as AsyncProcessGroup
    from forkd._async.sandbox import (
        AsyncSandbox as AsyncSandbox,
        AsyncSandboxGroup as AsyncSandboxGroup,
    )
    from forkd._async.shell import AsyncShell as AsyncShell
    from forkd._async.snapshot import AsyncSnapshot as AsyncSnapshot
    from forkd._async.volume import AsyncVolume as AsyncVolume
else:
    # Type checkers read the exports from the imports above.
    _exported = {name: value for name, value in globals().items() if name[0].isupper()}
    del _exported["TYPE_CHECKING"]
    _async_modules = {
        f"Async{name}": value.__module__.replace("_sync", "_async")
        for name, value in _exported.items()
        if value.__module__.startswith("forkd._sync.")
    }
    __all__ = sorted([*_exported, *_async_modules, "__version__"])

    def __getattr__(name):
        """Only those who use an async class pay for importing asyncio."""
        if name not in _async_modules:
            raise AttributeError(f"module 'forkd' has no attribute {name!r}")
        return getattr(import_module(_async_modules[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
