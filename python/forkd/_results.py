"""What the daemon's replies become."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar


@dataclass
class CommandResult:
    """A command's output and end. `exit_code` is -N after signal N, and 1 after a timeout."""

    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool = False
    oom_killed: bool = False
    truncated: bool = False
    duration_ms: float = 0.0


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    """What a piece of Python gave. `result` is the repr of a final expression."""

    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    stdout: str = ""
    stderr: str = ""
    exit_code: int
    timed_out: bool = False
    oom_killed: bool = False
    truncated: bool = False
    duration_ms: float = 0.0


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
    forked_from: str | None = None
    branch_count: int = 0
    expires_at_unix: float | None = None
    idle_pause_secs: float | None = None
    epoch: int
    pid: int | None
    memory_private_bytes: int
    memory_pss_bytes: int
    guest_addr: str


Result = TypeVar("Result", CommandResult, EvalResult, SandboxInfo)


def from_json(kind: type[Result], reply: Mapping[str, Any]) -> Result:
    """Fill a result, leaving out the fields that a newer daemon has added."""
    return kind(**{field.name: reply[field.name] for field in fields(kind) if field.name in reply})
