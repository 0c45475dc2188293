"""The daemon's routes, each as a function that builds a Call. No I/O."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fsencode
from typing import Any, Literal
from urllib.parse import quote, urlencode

from forkd._errors import UsageError
from forkd._records import Denial, Port, SandboxInfo, from_json
from forkd._wire import Call, Json

DEFAULT_TAG = "python"
DEFAULT_TIMEOUT_SECS = 30
DOWNLOAD_ASSETS = ("setup", "--download-only")

StrPath = str | PathLike[str]
Command = str | Sequence[StrPath]
BranchMode = Literal["full", "diff", "live"]


def health() -> Call[Json]:
    return Call("GET", "/healthz")


def list_snapshots(labels: Mapping[str, str] | None = None) -> Call[list[Json]]:
    return Call("GET", "/v1/snapshots" + query(labels))


def create_snapshot(fields: Mapping[str, Any]) -> Call[Json]:
    body = given(fields)
    first_use = _setup_for(body["from"]) if "from" in body else DOWNLOAD_ASSETS
    return Call("POST", "/v1/snapshots", body, long=True, first_use=first_use)


def upload(chunks: Iterable[bytes]) -> Call[str]:
    call: Call[Json] = Call("POST", "/v1/uploads", long=True, upload=chunks)
    return call.then(lambda reply: str(reply["upload"]))


def match_ignored(file: bytes, paths: Iterable[str]) -> Call[tuple[list[bool], bool]]:
    """The reply says which are ignored, and whether an ignored directory may hold what is not."""
    texts = [fsencode(path).decode(errors="replace") for path in paths]
    body = {"file": b64encode(file).decode(), "paths": texts}
    call: Call[Json] = Call("POST", "/v1/uploads/ignored", body)
    return call.then(lambda reply: (reply["ignored"], reply["exceptions"]))


def build_log(tag: str, offset: int) -> Call[None]:
    return Call("GET", f"{_snapshot_path(tag)}/log?offset={offset}", long=True)


def snapshot_info(tag: str) -> Call[Json]:
    return Call("GET", _snapshot_path(tag) + "/info")


def compact(tag: str, to: str) -> Call[Json]:
    return Call("POST", _snapshot_path(tag) + "/compact", {"to": to}, long=True)


def delete_snapshot(tag: str, cascade: bool, force: bool) -> Call[None]:
    return Call("DELETE", _snapshot_path(tag) + query(cascade=cascade, force=force), long=True)


def delete_snapshots(labels: Mapping[str, str], cascade: bool, force: bool) -> Call[list[str]]:
    if not labels:
        raise UsageError("no labels are given, which would match every snapshot")
    return Call("DELETE", "/v1/snapshots" + query(labels, cascade=cascade, force=force), long=True)


def pack(tag: str) -> Call[None]:
    return Call("GET", _snapshot_path(tag) + "/pack", long=True)


def unpack(tag: str | None, chunks: Iterable[bytes]) -> Call[Json]:
    return Call("POST", "/v1/snapshots/unpack" + query(tag=tag), long=True, upload=chunks)


def spawn(tag: str, n: int, options: Mapping[str, Any]) -> Call[list[Json]]:
    """Other options go to the daemon as they are, and it names any that it does not know."""
    if "n" in options or "snapshot_tag" in options:
        raise UsageError("n and snapshot_tag are not options: use Sandbox.spawn(n, tag)")
    body = {"snapshot_tag": tag, "n": n, **given(options)}
    call: Call[list[Json]] = Call("POST", "/v1/sandboxes", body, long=True, is_repeatable=True)
    return replace(call, first_use=_setup_for(tag), remake_tag=tag)


def fork(sandbox_id: str, n: int, options: Mapping[str, Any]) -> Call[list[Json]]:
    body = {"n": n, **given(options)}
    return Call("POST", sandbox_path(sandbox_id) + "/fork", body, long=True, is_repeatable=True)


def list_sandboxes(labels: Mapping[str, str] | None = None) -> Call[list[Json]]:
    return Call("GET", "/v1/sandboxes" + query(labels))


def get_sandbox(sandbox_id: str) -> Call[Json]:
    return Call("GET", sandbox_path(sandbox_id))


def update(sandbox_id: str, **fields: Any) -> Call[Json]:
    return Call("PATCH", sandbox_path(sandbox_id), given(fields), long=True)


def kill(sandbox_id: str) -> Call[None]:
    return Call("DELETE", sandbox_path(sandbox_id), long=True)


def renew(ids: Sequence[str]) -> Call[list[str]]:
    """The reply is those that are gone."""
    call: Call[Json] = Call("POST", "/v1/sandboxes/renew", {"ids": ids})
    return call.then(lambda reply: list(reply["missing"] or ()))


def act(sandbox_id: str, action: Literal["ping", "pause", "restart"]) -> Call[Json]:
    return Call("POST", f"{sandbox_path(sandbox_id)}/{action}", long=True)


def resume(sandbox_id: str, wait_secs: float | None) -> Call[Json]:
    body = given({"wait_secs": wait_secs}) or None
    return Call("POST", sandbox_path(sandbox_id) + "/resume", body, long=True)


def branch(sandbox_id: str, wait: bool, **fields: Any) -> Call[Json]:
    body = given({**fields, "wait": None if wait else False})
    return Call("POST", sandbox_path(sandbox_id) + "/branch", body, long=True)


def rollback(sandbox_id: str, tag: str) -> Call[Json]:
    return Call("POST", sandbox_path(sandbox_id) + "/rollback", {"tag": tag}, long=True)


def publish(sandbox_id: str, port: int, host_addr: str | None) -> Call[Port]:
    body = given({"port": port, "host_addr": host_addr})
    call: Call[Json] = Call("POST", sandbox_path(sandbox_id) + "/ports", body, long=True)
    return call.then(lambda reply: from_json(Port, reply))


def list_ports(sandbox_id: str) -> Call[list[Port]]:
    call: Call[list[Json]] = Call("GET", sandbox_path(sandbox_id) + "/ports")
    return call.then(lambda replies: [from_json(Port, reply) for reply in replies])


def unpublish(sandbox_id: str, port: int) -> Call[None]:
    return Call("DELETE", f"{sandbox_path(sandbox_id)}/ports/{segment(str(port))}", long=True)


def denials(sandbox_id: str) -> Call[list[Denial]]:
    call: Call[list[Json]] = Call("GET", sandbox_path(sandbox_id) + "/network/denials")
    return call.then(lambda replies: [from_json(Denial, reply) for reply in replies])


def list_workspaces() -> Call[list[Json]]:
    return Call("GET", "/v1/workspaces")


def create_workspace(name: str, tag: str, fields: Mapping[str, Any]) -> Call[Json]:
    body = {"name": name, "snapshot_tag": tag, **given(fields)}
    return Call("POST", "/v1/workspaces", body, long=True, first_use=_setup_for(tag))


def get_workspace(name: str) -> Call[Json]:
    return Call("GET", _workspace_path(name))


def act_on_workspace(name: str, action: Literal["suspend", "resume"]) -> Call[Json]:
    return Call("POST", f"{_workspace_path(name)}/{action}", long=True)


def delete_workspace(name: str) -> Call[None]:
    return Call("DELETE", _workspace_path(name), long=True)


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


def given(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def remedy(call: Call[Any], error: Exception) -> tuple[str, ...]:
    """The `forkd` command that may make a call succeed. A template's first use wants the kernel."""
    lacks_assets = "run `forkd setup`" in str(error) and call.upload is None
    return call.first_use or (DOWNLOAD_ASSETS if lacks_assets else ())


def _setup_for(tag: str) -> tuple[str, ...]:
    return ("setup",) if tag == DEFAULT_TAG else ()


def query(labels: Mapping[str, str] | None = None, **fields: str | bool | None) -> str:
    pairs = [("label", f"{key}={value}") for key, value in (labels or {}).items()]
    pairs += [(name, "true" if value is True else value) for name, value in fields.items() if value]
    return f"?{urlencode(pairs, errors='replace')}" if pairs else ""


def _snapshot_path(tag: str) -> str:
    return f"/v1/snapshots/{segment(tag)}"


def _workspace_path(name: str) -> str:
    return f"/v1/workspaces/{segment(name)}"


def sandbox_path(sandbox_id: str) -> str:
    return f"/v1/sandboxes/{segment(sandbox_id)}"


def segment(name: str) -> str:
    # An empty name or dots would turn the path into another route's.
    if not isinstance(name, str) or not name.strip("."):
        raise UsageError(f"{name!r:.60} is not an id or a tag")
    return quote(name, safe="", errors="replace")
