"""The daemon's records, as values."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """The daemon's record of a sandbox, at one moment."""

    id: str
    snapshot_tag: str
    state: str
    reason: str | None
    created_at_unix: int
    isolation: str
    hypervisor: str
    labels: dict[str, str]
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    services: list[str] = field(default_factory=list)
    warning: str | None = None
    tenant: str | None = None
    forked_from: str | None = None
    forked_after: int = 0
    tentative: bool = False
    checkpoints: int = 0
    self_fork_limit: int = 0
    self_fork_index: int = 0
    pooled: bool = False
    branch_count: int = 0
    expires_at_unix: float | None = None
    idle_pause_secs: float | None = None
    preemptible: bool = False
    lease_secs: float | None = None
    abandoned_at_unix: float | None = None
    memory_limit_mib: int | None = None
    cpu_limit: float | None = None
    disk_mib_per_sec: float | None = None
    disk_iops: int | None = None
    network_mib_per_sec: float | None = None
    network: dict[str, list[str]] | None = None
    secrets: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    volumes: list[dict[str, Any]] = field(default_factory=list)
    epoch: int
    pid: int | None
    memory_private_bytes: int = 0
    memory_pss_bytes: int = 0
    guest_addr: str


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """A command or a piece of code. `checkpoint` is the tag of a snapshot from just before it."""

    index: int
    after: int
    kind: str
    text: str
    at_unix: float
    outcome: str
    exit_code: int | None = None
    error: str | None = None
    duration_ms: float | None = None
    checkpoint: str | None = None
    branches: list[str] = field(default_factory=list)
    undone: bool = False


@dataclass(frozen=True, kw_only=True)
class Change:
    """`change` is "added", "modified" or "deleted". `patch` suits `git apply`."""

    path: str
    change: str
    patch: str | None = None
    too_large: bool = False


@dataclass(frozen=True, kw_only=True)
class OutboxItem:
    """A "request" or a "message". `outcome` is "queued", "sent", "failed" or "unknown"."""

    key: str
    kind: str
    method: str | None = None
    url: str | None = None
    message: Any = None
    outcome: str
    attempts: int
    status: int | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class VolumeInfo:
    """`sandboxes` are the ids of those that mount it."""

    name: str
    created_at_unix: int
    size_bytes: int
    sandboxes: list[str]


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """A command, a piece of code or a template's server, at one moment."""

    id: str
    pid: int = 0
    args: list[str] = field(default_factory=list)
    kind: str
    pty: bool = False
    running: bool
    started_at_unix: float = 0
    epoch: int
    input_offset: int = 0
    output_offset: int = 0
    exit_code: int | None = None


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """`type` is "file", "dir", "symlink" or "other". A link has a `target`."""

    name: str
    path: str
    type: str
    size: int
    mode: int
    owner: str
    group: str
    modified_unix: float
    target: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileEvent:
    """`type` is "created", "modified" or "removed"; or "overflow", when some were missed."""

    type: str
    path: str = ""


@dataclass(frozen=True, kw_only=True)
class Port:
    """A guest's port, its address on the daemon's host, and its URL for a browser."""

    port: int
    host_addr: str
    url: str = field(default="", repr=False)  # it holds a key


@dataclass(frozen=True, kw_only=True)
class Denial:
    """Traffic that the network policy stopped, and how often."""

    at_unix: float
    protocol: str
    destination: str = ""
    name: str = ""
    reason: str
    count: int


@dataclass(frozen=True, kw_only=True)
class Event:
    """A sandbox's event has its `id`, and a snapshot's its `tag`."""

    type: str
    id: str | None = None
    tag: str | None = None
    sandbox: SandboxInfo | None = None
    snapshot: dict[str, Any] | None = None


Record = TypeVar("Record", bound="DataclassInstance")


def from_json(kind: type[Record], reply: Mapping[str, Any]) -> Record:
    """Fill a record, leaving out the fields that a newer daemon has added."""
    # Go writes an empty list or map as null.
    return kind(
        **{
            each.name: reply[each.name]
            for each in fields(kind)
            if each.name in reply
            and (reply[each.name] is not None or each.default_factory is MISSING)
        }
    )


def event_of(message: Mapping[str, Any]) -> Event:
    sandbox = message.get("sandbox")
    return from_json(Event, {**message, "sandbox": sandbox and from_json(SandboxInfo, sandbox)})
