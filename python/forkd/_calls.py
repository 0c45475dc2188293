"""The routes that several classes call, and the parts of a request. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Literal
from urllib.parse import quote, urlencode

from forkd._errors import UsageError
from forkd._wire import Call, Json

DEFAULT_TAG = "python"
DEFAULT_TIMEOUT_SECS = 30
DOWNLOAD_ASSETS = ("setup", "--download-only")

StrPath = str | PathLike[str]
Command = str | Sequence[StrPath]
BranchMode = Literal["full", "diff", "live"]


def list_snapshots(labels: Mapping[str, str] | None = None) -> Call[list[Json]]:
    return Call("GET", "/v1/snapshots" + query(labels))


def create_snapshot(fields: Mapping[str, Any]) -> Call[Json]:
    body = given(fields)
    first_use = setup_for(body["from"]) if "from" in body else DOWNLOAD_ASSETS
    return Call("POST", "/v1/snapshots", body, long=True, first_use=first_use)


def upload(chunks: Iterable[bytes]) -> Call[str]:
    call: Call[Json] = Call("POST", "/v1/uploads", long=True, upload=chunks)
    return call.then(lambda reply: str(reply["upload"]))


def build_log(tag: str, offset: int) -> Call[None]:
    return Call("GET", f"{snapshot_path(tag)}/log?offset={offset}", long=True)


def snapshot_info(tag: str) -> Call[Json]:
    return Call("GET", snapshot_path(tag) + "/info")


def delete_snapshot(tag: str, cascade: bool, force: bool) -> Call[None]:
    return Call("DELETE", snapshot_path(tag) + query(cascade=cascade, force=force), long=True)


def spawn(tag: str, n: int, options: Mapping[str, Any]) -> Call[list[Json]]:
    """Other options go to the daemon as they are, and it names any that it does not know."""
    if "n" in options or "snapshot_tag" in options:
        raise UsageError("n and snapshot_tag are not options: use Sandbox.spawn(n, tag)")
    if "template" in options:
        raise UsageError("template is not an option: did you mean tag, the first argument?")
    body = {"snapshot_tag": tag, "n": n, **given(options)}
    call: Call[list[Json]] = Call("POST", "/v1/sandboxes", body, long=True, is_repeatable=True)
    return replace(call, first_use=setup_for(tag), remake_tag=tag)


def list_sandboxes(labels: Mapping[str, str] | None = None) -> Call[list[Json]]:
    return Call("GET", "/v1/sandboxes" + query(labels))


def get_sandbox(sandbox_id: str) -> Call[Json]:
    return Call("GET", sandbox_path(sandbox_id))


def kill(sandbox_id: str) -> Call[None]:
    return Call("DELETE", sandbox_path(sandbox_id), long=True)


def branch(sandbox_id: str, wait: bool, **fields: Any) -> Call[Json]:
    body = given({**fields, "wait": None if wait else False})
    return Call("POST", sandbox_path(sandbox_id) + "/branch", body, long=True)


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


def setup_for(tag: str) -> tuple[str, ...]:
    return ("setup",) if tag == DEFAULT_TAG else ()


def query(labels: Mapping[str, str] | None = None, **fields: str | bool | None) -> str:
    pairs = [("label", f"{key}={value}") for key, value in (labels or {}).items()]
    pairs += [(name, "true" if value is True else value) for name, value in fields.items() if value]
    return f"?{urlencode(pairs, errors='replace')}" if pairs else ""


def snapshot_path(tag: str) -> str:
    return f"/v1/snapshots/{segment(tag)}"


def sandbox_path(sandbox_id: str) -> str:
    return f"/v1/sandboxes/{segment(sandbox_id)}"


def segment(name: str) -> str:
    # An empty name or dots would turn the path into another route's.
    if not isinstance(name, str) or not name.strip("."):
        raise UsageError(f"{name!r:.60} is not an id or a tag")
    return quote(name, safe="", errors="replace")
