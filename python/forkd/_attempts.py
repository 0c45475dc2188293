"""What an exploration gives."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Generic, Literal, SupportsFloat, TypeVar

from forkd._errors import UsageError
from forkd._records import OutboxItem

Candidate = TypeVar("Candidate")
Outcome = Literal["scored", "failed", "timed_out", "stopped"]

_KEPT_CHARACTERS = 1 << 20


@dataclass(kw_only=True)
class Attempt(Generic[Candidate]):
    """One candidate's try. It was "stopped" if another was good enough before it had ended.

    `output` is the end of what its `commands.run`, `eval` and `run_code` printed.
    """

    index: int
    candidate: Candidate
    outcome: Outcome = "stopped"
    score: float | None = None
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
    """The end of what a sandbox's calls printed."""

    def __init__(self) -> None:
        self.text = ""

    def add(self, *texts: str | None) -> None:
        self.text = "".join([self.text, *filter(None, texts)])[-_KEPT_CHARACTERS:]


def score_of(value: object) -> float | None:
    if value is None:
        return None
    if not isinstance(value, SupportsFloat) or math.isnan(value):
        raise UsageError(f"the attempt returned {value!r:.80}, and a score is a number or None")
    return float(value)
