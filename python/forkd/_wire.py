"""A REST call as a value: its bytes, its time limit and its reply's meaning. No I/O."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

from forkd._errors import ControllerError, UsageError, refusal

Reply = TypeVar("Reply")
Converted = TypeVar("Converted")

# Sockets overflow on much more, and the daemon refuses it.
_LONGEST_WAIT_SECS = 366 * 24 * 3600


def _unchanged(reply: Any) -> Any:
    return reply


@dataclass(frozen=True)
class Call(Generic[Reply]):
    method: str
    path: str
    body: Mapping[str, Any] | None = None
    # How long the daemon may rightly work before it replies; None is without bound.
    work_secs: float | None = 0
    # The `forkd` command that makes what this call needs, if a local daemon lacks it.
    first_use: tuple[str, ...] = ()
    convert: Callable[[Any], Reply] = _unchanged

    def then(self, convert: Callable[[Reply], Converted]) -> Call[Converted]:
        """The same request, with its reply passed through `convert`."""
        same = cast("Call[Any]", self)
        return replace(same, convert=lambda reply: convert(self.convert(reply)))

    def reply_timeout(self, patience: float | None) -> float | None:
        """The limit on silence, which starts only when the work's own limit has passed."""
        if self.work_secs is None or patience is None:
            return None
        return min(max(self.work_secs, 0) + patience, _LONGEST_WAIT_SECS)

    def encode(self) -> bytes:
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


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{value!r:.60} is not text, a number, a list or a mapping")
