"""Tries candidates in tentative forks, and keeps only the best child alive."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Generic

from forkd import _leases
from forkd._async.lifecycle import Child
from forkd._asyncio.concurrency import Queue, background, gather, settled, shielded, sleep
from forkd._attempts import Attempt, Candidate, Exploration, Transcript, Verdict, verdict_of
from forkd._errors import ForkdError, UsageError, WaitTimeoutError

DEFAULT_CONCURRENCY = 8
GoodEnough = float | Callable[[float], bool] | None


class AsyncExplorer(Generic[Child, Candidate]):
    """Leaving its `with` block kills every child that it has."""

    def __init__(
        self,
        source: Child,
        candidates: Iterable[Candidate],
        concurrency: int,
        timeout: float | None,
        good_enough: GoodEnough,
        options: Mapping[str, Any],
    ) -> None:
        if concurrency < 1:
            raise UsageError(f"concurrency is {concurrency}, and must be at least 1")
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"timeout is {timeout}, and must be seconds, or 0 for no limit")
        self._source = source
        self._attempts = [Attempt(index=i, candidate=each) for i, each in enumerate(candidates)]
        self._concurrency, self._timeout, self._good_enough = concurrency, timeout, good_enough
        self._options = {**options, "tentative": True}
        self._children: list[Child] = []
        self._scored: dict[int, Child] = {}
        self._verdicts = [Queue[Verdict]() for _ in self._attempts]
        self._is_good_enough = False

    async def __aenter__(self) -> AsyncExplorer[Child, Candidate]:
        return self

    async def __aexit__(self, *_: object) -> None:
        await shielded(lambda: self._discard(c for c in self._children if not c._is_inherited))

    async def fork_source(self) -> Child:
        """Make a fork, from which the attempts then start."""
        [self._source] = await self._fork(1)
        return self._source

    async def _fork(self, n: int) -> list[Child]:
        children = await self._source._fork(n, **self._options)
        self._children += children
        return children

    async def run(
        self, attempt: Callable[[Child, Candidate], Awaitable[object]]
    ) -> tuple[Exploration[Candidate], Child | None]:
        """Return the result, and the winner's child."""
        ready: list[Child] = []
        if len(self._attempts) > self._concurrency:
            # Those that wait for a slot must still start from this instant.
            source = await self.fork_source()
            await source.pause()
        elif self._attempts:
            ready = await self._fork(len(self._attempts))

        async def try_candidate(index: int) -> None:
            if self._is_good_enough:
                return
            try:
                child = ready[index] if ready else (await self._fork(1))[0]
            except ForkdError as error:
                self._attempts[index].outcome, self._attempts[index].error = "failed", error
                return
            await self._try(index, child, attempt)
            await self._judge(index, child)

        tasks = [partial(try_candidate, index) for index in range(len(self._attempts))]
        await gather(tasks, self._concurrency)
        if (best := self._best(list(self._scored))) is None:
            return Exploration(None, self._attempts), None
        return Exploration(self._attempts[best], self._attempts), self._scored[best]

    async def _try(
        self,
        index: int,
        child: Child,
        attempt: Callable[[Child, Candidate], Awaitable[object]],
    ) -> None:
        """The first verdict counts: the attempt's own, the alarm's, or that another has won."""
        verdicts, began = self._verdicts[index], time.monotonic()
        transcript = child._transcript = Transcript()

        async def work() -> None:
            try:
                value: object = await settled(attempt(child, self._attempts[index].candidate))
                verdicts.put_nowait(verdict_of(value))
            except BaseException as error:  # even sys.exit() fails only this attempt
                verdicts.put_nowait({"outcome": "failed", "error": error})

        async def alarm() -> None:
            if self._timeout:
                await sleep(self._timeout)
                error = WaitTimeoutError(f"the attempt was stopped after {self._timeout} s")
                verdicts.put_nowait({"outcome": "timed_out", "error": error})

        async with background(work), background(alarm):
            verdict = await verdicts.get()
            verdict.update(output=transcript.text, duration_ms=(time.monotonic() - began) * 1000)
            self._attempts[index] = replace(self._attempts[index], **verdict)

    async def _judge(self, index: int, child: Child) -> None:
        score, enough = self._attempts[index].score, self._good_enough
        if score is None:
            await self._discard([child])
            return
        if enough is not None and (enough(score) if callable(enough) else score >= enough):
            self._is_good_enough = True
            for verdicts in self._verdicts:
                verdicts.put_nowait({"outcome": "stopped"})
        self._scored[index] = child
        rivals = list(self._scored)
        best = self._best(rivals)
        # Another thread may be dropping the same ones.
        losers = [self._scored.pop(each, None) for each in rivals if each != best]
        await self._discard(filter(None, losers))

    def _best(self, indexes: list[int]) -> int | None:
        return max(indexes, key=lambda i: (self._attempts[i].score, -i), default=None)

    async def _discard(self, children: Iterable[Child]) -> None:
        for child in list(children):
            try:
                await child.kill()
            except ForkdError:
                _leases.release([child.id])  # which ends it too
