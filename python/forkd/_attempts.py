"""What an exploration gives."""

import io
import math
import threading
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, SupportsFloat, TypeVar

from forkd._errors import UsageError
from forkd._records import OutboxItem

Candidate = TypeVar("Candidate")
Outcome = Literal["scored", "failed", "timed_out", "stopped"]
# Fields of an Attempt.
Verdict = dict[str, Any]

_KEPT_CHARACTERS = 1 << 20


@dataclass(kw_only=True)
class Attempt(Generic[Candidate]):
    """One candidate's try. It was "stopped" if another was good enough before it had ended.

    `value` is the second of a pair that it returned. `output` is the end of what its commands and
    code printed.
    """

    index: int
    candidate: Candidate
    outcome: Outcome = "stopped"
    score: float | None = None
    value: Any = None
    output: str = ""
    error: BaseException | None = None
    duration_ms: float = 0.0
    branch: str | None = None


@dataclass(frozen=True)
class Exploration(Generic[Candidate]):
    """`attempts` keep the candidates' order. `winner` is one of them, or None if all failed.

    `outbox` is what the winner had queued, as it was released.
    """

    winner: Attempt[Candidate] | None
    attempts: list[Attempt[Candidate]]
    outbox: list[OutboxItem] = field(default_factory=list)


class Transcript:
    """The end of what a sandbox's commands and code printed."""

    def __init__(self) -> None:
        self._text = io.StringIO()
        self._lock = threading.Lock()

    @property
    def text(self) -> str:
        with self._lock:
            return self._text.getvalue()[-_KEPT_CHARACTERS:]

    def add(self, text: str) -> None:
        with self._lock:
            self._text.write(text)
            if self._text.tell() > 2 * _KEPT_CHARACTERS:
                kept, self._text = self._text.getvalue()[-_KEPT_CHARACTERS:], io.StringIO()
                self._text.write(kept)


def verdict_of(returned: object) -> Verdict:
    """Judge what an attempt returned: a score, or a score and a value."""
    score, value = returned, None
    if isinstance(returned, tuple) and len(returned) == 2:
        score, value = returned
    if getattr(score, "shape", None) == () and hasattr(score, "item"):
        score = score.item()  # numpy's False is not Python's
    failed: Verdict = {"outcome": "failed", "value": value}
    if score is None or score is False:
        return failed
    if not isinstance(score, SupportsFloat) or not math.isfinite(score):
        wanted = "a finite number, True, False or None"
        return failed | {"error": UsageError(f"the score is {score!r:.80}, and must be {wanted}")}
    return {"outcome": "scored", "score": float(score), "value": value}
