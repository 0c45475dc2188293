"""The daemon's routes, each as a function that builds a Call. No I/O."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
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
    memory_limit_mib: int | None
    per_child_netns: bool
    prewarm: bool
    live_fork: bool
    hugepages: bool


def health() -> Call[Json]:
    return Call("GET", "/healthz")


def list_snapshots() -> Call[list[Json]]:
    return Call("GET", "/v1/snapshots")


def create_snapshot(fields: Mapping[str, Any]) -> Call[Json]:
    download = ("setup", "--download-only")
    return Call("POST", "/v1/snapshots", _given(fields), work_secs=None, first_use=download)


def delete_snapshot(tag: str) -> Call[None]:
    return Call("DELETE", f"/v1/snapshots/{_segment(tag)}")


def spawn(tag: str, n: int, options: Mapping[str, Any]) -> Call[list[Json]]:
    """Other options go to the daemon as they are, and it names any that it does not know."""
    if "n" in options or "snapshot_tag" in options:
        raise UsageError("n and snapshot_tag are not options: use Sandbox.spawn(n, tag)")
    body = {"snapshot_tag": tag, "n": n, **_given(options)}
    first_use = ("setup",) if tag == DEFAULT_TAG else ()
    return Call("POST", "/v1/sandboxes", body, work_secs=None, first_use=first_use)


def list_sandboxes(labels: Mapping[str, str] | None = None) -> Call[list[Json]]:
    query = urlencode([("label", f"{key}={value}") for key, value in (labels or {}).items()])
    return Call("GET", f"/v1/sandboxes?{query}" if query else "/v1/sandboxes")


def get_sandbox(sandbox_id: str) -> Call[Json]:
    return Call("GET", _sandbox_path(sandbox_id))


def kill(sandbox_id: str) -> Call[None]:
    return Call("DELETE", _sandbox_path(sandbox_id))


def ping(sandbox_id: str) -> Call[Json]:
    return Call("POST", _sandbox_path(sandbox_id) + "/ping")


def branch(sandbox_id: str, fields: Mapping[str, Any]) -> Call[Json]:
    return Call("POST", _sandbox_path(sandbox_id) + "/branch", _given(fields), work_secs=None)


def execute(sandbox_id: str, args: Sequence[StrPath], timeout: float, **fields: Any) -> Call[Json]:
    if isinstance(args, str | bytes):
        raise UsageError(f"{args!r:.60} is not a list of arguments")
    body = _given({"args": list(args), "timeout_secs": timeout, **fields})
    return Call("POST", _sandbox_path(sandbox_id) + "/exec", body, work_secs=timeout or None)


def evaluate(sandbox_id: str, code: str, timeout: float) -> Call[Json]:
    body = _given({"code": code, "timeout_secs": timeout})
    return Call("POST", _sandbox_path(sandbox_id) + "/eval", body, work_secs=timeout or None)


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


def _sandbox_path(sandbox_id: str) -> str:
    return f"/v1/sandboxes/{_segment(sandbox_id)}"


def _segment(name: str) -> str:
    # An empty name or dots would turn the path into another route's.
    if not isinstance(name, str) or not name.strip("."):
        raise UsageError(f"{name!r:.60} is not an id or a tag")
    return quote(name, safe="", errors="replace")
