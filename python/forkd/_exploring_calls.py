"""The routes for adopting, history, diff, merge and the outbox. No I/O."""

from __future__ import annotations

import os
from collections.abc import Iterable
from urllib.parse import urlencode

from forkd._calls import Command, StrPath, given, sandbox_path
from forkd._errors import UsageError
from forkd._records import Change, HistoryEntry, OutboxItem, Result, from_json
from forkd._wire import Call, Json

Patterns = str | Iterable[str]


def _each(kind: type[Result], call: Call[list[Json]]) -> Call[list[Result]]:
    return call.then(lambda replies: [from_json(kind, reply) for reply in replies])


def adopt(sandbox_id: str, other_id: str) -> Call[Json]:
    body = {"from": other_id}
    return Call("POST", sandbox_path(sandbox_id) + "/adopt", body, long=True, is_repeatable=True)


def history(sandbox_id: str) -> Call[list[HistoryEntry]]:
    return _each(HistoryEntry, Call("GET", sandbox_path(sandbox_id) + "/history"))


def undo(sandbox_id: str, steps: int, before: int | None) -> Call[Json]:
    body = given({"steps": None if steps == 1 else steps, "before": before})
    return Call("POST", sandbox_path(sandbox_id) + "/undo", body, long=True)


def commands_of(commands: Iterable[Command]) -> list[Command]:
    if isinstance(commands, str):
        raise UsageError("commands is a list with one for each attempt, such as [command] * 4")
    return list(commands)


def _scope(path: StrPath, exclude: Patterns) -> Json:
    return {
        "path": os.fspath(path),
        "exclude": [exclude] if isinstance(exclude, str) else [*exclude],
    }


def diff(
    sandbox_id: str, path: StrPath, against: str | None, exclude: Patterns
) -> Call[list[Change]]:
    fields = given({**_scope(path, exclude), "against": against})
    query = urlencode(fields, doseq=True, errors="surrogateescape")
    return _each(Change, Call("GET", f"{sandbox_path(sandbox_id)}/diff?{query}", long=True))


def merge(sandbox_id: str, other_id: str, path: StrPath, exclude: Patterns) -> Call[list[Change]]:
    body = {"from": other_id, **_scope(path, exclude)}
    call: Call[Json] = Call("POST", sandbox_path(sandbox_id) + "/merge", body, long=True)
    return _each(Change, call.then(lambda reply: reply["applied"]))


def outbox(sandbox_id: str) -> Call[list[OutboxItem]]:
    return _each(OutboxItem, Call("GET", sandbox_path(sandbox_id) + "/outbox", long=True))


def release(
    sandbox_id: str, source: str | None = None, *, key: str | None = None
) -> Call[list[OutboxItem]]:
    body = given({"from": source, "resend": None if key is None else [key]})
    path = sandbox_path(sandbox_id) + "/outbox/release"
    return _each(OutboxItem, Call("POST", path, body, long=True))
