"""The daemon's routes, each as a function that builds a Call. No I/O."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict
from urllib.parse import quote, urlencode

from forkd._errors import EvalError, UsageError
from forkd._results import CommandResult, EvalResult, SandboxInfo, from_json
from forkd._wire import Call

DEFAULT_TAG = "python"
DEFAULT_TIMEOUT_SECS = 30

Json = dict[str, Any]
StrPath = str | PathLike[str]
Command = str | Sequence[StrPath]
BranchMode = Literal["full", "diff", "live"]

_BASH_OR_SH = 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"'


class SpawnOptions(TypedDict, total=False):
    """The keywords of whatever starts sandboxes."""

    env: Mapping[str, str] | None
    labels: Mapping[str, str] | None
    reseed: bool
    cold: bool
    ttl_secs: float | None
    idle_pause_secs: float | None
    memory_limit_mib: int | None
    per_child_netns: bool
    prewarm: bool
    live_fork: bool
    hugepages: bool


def health() -> Call[Json]:
    return Call("GET", "/healthz")


def list_snapshots(labels: Mapping[str, str] | None = None) -> Call[list[Json]]:
    return Call("GET", "/v1/snapshots" + _query(labels))


def create_snapshot(fields: Mapping[str, Any]) -> Call[Json]:
    body = _given(fields)
    first_use = _setup_for(body["from"]) if "from" in body else ("setup", "--download-only")
    return Call("POST", "/v1/snapshots", body, long=True, first_use=first_use)


def snapshot_info(tag: str) -> Call[Json]:
    return Call("GET", _snapshot_path(tag) + "/info")


def compact(tag: str, to: str) -> Call[Json]:
    return Call("POST", _snapshot_path(tag) + "/compact", {"to": to}, long=True)


def delete_snapshot(tag: str, cascade: bool, force: bool) -> Call[None]:
    return Call("DELETE", _snapshot_path(tag) + _query(cascade=cascade, force=force), long=True)


def delete_snapshots(labels: Mapping[str, str], cascade: bool, force: bool) -> Call[list[str]]:
    if not labels:
        raise UsageError("no labels are given, which would match every snapshot")
    return Call("DELETE", "/v1/snapshots" + _query(labels, cascade=cascade, force=force), long=True)


def pack(tag: str, write: Callable[[bytes], object]) -> Call[None]:
    return Call("GET", _snapshot_path(tag) + "/pack", long=True, download=write)


def unpack(tag: str | None, chunks: Iterable[bytes]) -> Call[Json]:
    return Call("POST", "/v1/snapshots/unpack" + _query(tag=tag), long=True, upload=chunks)


def spawn(tag: str, n: int, options: Mapping[str, Any]) -> Call[list[Json]]:
    """Other options go to the daemon as they are, and it names any that it does not know."""
    if "n" in options or "snapshot_tag" in options:
        raise UsageError("n and snapshot_tag are not options: use Sandbox.spawn(n, tag)")
    body = {"snapshot_tag": tag, "n": n, **_given(options)}
    return Call("POST", "/v1/sandboxes", body, long=True, first_use=_setup_for(tag))


def fork(sandbox_id: str, n: int, options: Mapping[str, Any]) -> Call[list[Json]]:
    return Call("POST", _sandbox_path(sandbox_id) + "/fork", {"n": n, **_given(options)}, long=True)


def list_sandboxes(labels: Mapping[str, str] | None = None) -> Call[list[Json]]:
    return Call("GET", "/v1/sandboxes" + _query(labels))


def get_sandbox(sandbox_id: str) -> Call[Json]:
    return Call("GET", _sandbox_path(sandbox_id))


def update(sandbox_id: str, **fields: Any) -> Call[Json]:
    return Call("PATCH", _sandbox_path(sandbox_id), _given(fields), long=True)


def kill(sandbox_id: str) -> Call[None]:
    return Call("DELETE", _sandbox_path(sandbox_id), long=True)


def act(sandbox_id: str, action: Literal["ping", "pause", "resume", "restart"]) -> Call[Json]:
    return Call("POST", f"{_sandbox_path(sandbox_id)}/{action}", long=True)


def branch(sandbox_id: str, wait: bool, **fields: Any) -> Call[Json]:
    body = _given({**fields, "wait": None if wait else False})
    return Call("POST", _sandbox_path(sandbox_id) + "/branch", body, long=True)


def rollback(sandbox_id: str, tag: str) -> Call[Json]:
    return Call("POST", _sandbox_path(sandbox_id) + "/rollback", {"tag": tag}, long=True)


def list_workspaces() -> Call[list[Json]]:
    return Call("GET", "/v1/workspaces")


def create_workspace(name: str, tag: str, fields: Mapping[str, Any]) -> Call[Json]:
    body = {"name": name, "snapshot_tag": tag, **_given(fields)}
    return Call("POST", "/v1/workspaces", body, long=True, first_use=_setup_for(tag))


def get_workspace(name: str) -> Call[Json]:
    return Call("GET", _workspace_path(name))


def act_on_workspace(name: str, action: Literal["suspend", "resume"]) -> Call[Json]:
    return Call("POST", f"{_workspace_path(name)}/{action}", long=True)


def delete_workspace(name: str) -> Call[None]:
    return Call("DELETE", _workspace_path(name), long=True)


def execute(sandbox_id: str, args: Sequence[StrPath], timeout: float, **fields: Any) -> Call[Json]:
    if isinstance(args, str | bytes):
        raise UsageError(f"{args!r:.60} is not a list of arguments")
    body = _given({"args": list(args), "timeout_secs": timeout, **fields})
    return Call("POST", _sandbox_path(sandbox_id) + "/exec", body, long=True)


def evaluate(sandbox_id: str, code: str, timeout: float) -> Call[Json]:
    body = _given({"code": code, "timeout_secs": timeout})
    return Call("POST", _sandbox_path(sandbox_id) + "/eval", body, long=True)


def run_command(
    sandbox_id: str, command: Command, timeout: float, stdin: str | bytes | None, **fields: Any
) -> Call[CommandResult]:
    args = ["/bin/sh", "-c", _BASH_OR_SH, "sh", command] if isinstance(command, str) else command
    if isinstance(stdin, bytes | bytearray):
        fields.update(stdin=b64encode(stdin).decode(), encoding="base64")
        call = execute(sandbox_id, args, timeout, **fields).then(_decode_outputs)
    else:
        call = execute(sandbox_id, args, timeout, stdin=stdin, **fields)
    return call.then(lambda reply: from_json(CommandResult, reply))


def run_code(sandbox_id: str, code: str, timeout: float) -> Call[EvalResult]:
    return evaluate(sandbox_id, code, timeout).then(lambda reply: from_json(EvalResult, reply))


def value_of(result: EvalResult) -> str | None:
    if result.error is not None:
        raise EvalError(result)
    return result.result


def info_of(reply: Json) -> SandboxInfo:
    return from_json(SandboxInfo, reply)


def infos_of(replies: list[Json]) -> list[SandboxInfo]:
    return [info_of(reply) for reply in replies]


def sandbox_id_of(target: str) -> str:
    """Read the id in a `guest_addr`."""
    name = target.partition(":")[0]
    if not name.startswith("sb-"):
        raise UsageError(
            f"the target {target!r} names no sandbox: pass a sandbox's guest_addr, "
            "or use Sandbox.connect(id)"
        )
    return name


def _decode_outputs(reply: Json) -> Json:
    streams = ("stdout", "stderr")
    return reply | {name: b64decode(reply[name]).decode(errors="replace") for name in streams}


def _given(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _setup_for(tag: str) -> tuple[str, ...]:
    return ("setup",) if tag == DEFAULT_TAG else ()


def _query(labels: Mapping[str, str] | None = None, **fields: str | bool | None) -> str:
    pairs = [("label", f"{key}={value}") for key, value in (labels or {}).items()]
    pairs += [(name, "true" if value is True else value) for name, value in fields.items() if value]
    return f"?{urlencode(pairs, errors='replace')}" if pairs else ""


def _snapshot_path(tag: str) -> str:
    return f"/v1/snapshots/{_segment(tag)}"


def _workspace_path(name: str) -> str:
    return f"/v1/workspaces/{_segment(name)}"


def _sandbox_path(sandbox_id: str) -> str:
    return f"/v1/sandboxes/{_segment(sandbox_id)}"


def _segment(name: str) -> str:
    # An empty name or dots would turn the path into another route's.
    if not isinstance(name, str) or not name.strip("."):
        raise UsageError(f"{name!r:.60} is not an id or a tag")
    return quote(name, safe="", errors="replace")
