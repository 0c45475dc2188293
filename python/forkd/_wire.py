"""A REST call as a value: its bytes, its time limit and its reply's meaning. No I/O."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

from forkd._errors import ControllerError, UsageError, refusal
from forkd._records import Record, from_json

Json = dict[str, Any]
Reply = TypeVar("Reply")
Converted = TypeVar("Converted")


def _unchanged(reply: Any) -> Any:
    return reply


@dataclass(frozen=True)
class Call(Generic[Reply]):
    method: str
    path: str
    body: Mapping[str, Any] | None = None
    # Whether the daemon may rightly be silent for any time. So is every call on a guest: it may
    # have to wait out a pause and wake the sandbox before its own limit starts to count.
    long: bool = False
    # The `forkd` command that makes what this call needs, if a local daemon lacks it.
    first_use: tuple[str, ...] = ()
    # A body that is streamed, in place of JSON.
    upload: bytes | Iterable[bytes] | None = None
    # How long the caller of a long call wants to wait for the next part of its reply.
    silence: float | None = None
    # Whether the daemon runs it at most once for a key, across restarts too, and that key.
    is_repeatable: bool = False
    key: str | None = None
    # Whether only the reply to that key is wanted, if the call was carried out.
    is_replay_only: bool = False
    # The tag whose remake the client will follow, so that the daemon need not wait for that.
    remake_tag: str | None = None
    convert: Callable[[Any], Reply] = _unchanged

    def then(self, convert: Callable[[Reply], Converted]) -> Call[Converted]:
        """The same request, with its reply passed through `convert`."""
        same = cast("Call[Any]", self)
        return replace(same, convert=lambda reply: convert(self.convert(reply)))

    def into(self: Call[Any], kind: type[Record]) -> Call[Record]:
        return self.then(lambda reply: from_json(kind, reply))

    def into_list(self: Call[Any], kind: type[Record]) -> Call[list[Record]]:
        return self.then(lambda replies: [from_json(kind, reply) for reply in replies])

    def encode(self) -> bytes | Iterable[bytes]:
        if self.upload is not None:
            return self.upload
        if self.body is None:
            return b""
        try:
            text = json.dumps(self.body, ensure_ascii=False, allow_nan=False, default=_plain)
            return text.encode()
        except (TypeError, ValueError) as error:
            raise UsageError(f"the request cannot be sent as JSON: {error}") from None

    def decode(self, status: int, content: bytes, url: str) -> Reply:
        try:
            body = json.loads(content) if content else None
        except ValueError:
            raise ControllerError(status, content.decode(errors="replace"), url) from None
        if not 200 <= status < 300:
            raise refusal(status, "" if body is None else body, url)
        try:
            return self.convert(body)
        except (LookupError, TypeError, ValueError) as error:  # not a forkd daemon
            raise ControllerError(status, body, url) from error


def decode_message(text: str | bytes, url: str) -> Json:
    """One message of a stream. An error is raised."""
    try:
        message: Json = json.loads(text)
        kind = message["type"]
    except (LookupError, TypeError, ValueError):
        raise ControllerError(200, text, url) from None
    if kind == "error":
        raise refusal(None, message, url)
    return message


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{value!r:.60} is not text, a number, a list or a mapping")
