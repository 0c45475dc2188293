"""The part of a sandbox that tries several paths, and goes back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, cast

from forkd import _calls, _git, _leases
from forkd._async.explorer import DEFAULT_CONCURRENCY, AsyncExplorer, GoodEnough
from forkd._async.guest import AsyncGuest
from forkd._async.repo import AsyncRepoCopy
from forkd._asyncio.concurrency import blocking, settled
from forkd._attempts import Candidate, Exploration
from forkd._calls import Command, StrPath
from forkd._options import SpawnOptions
from forkd._records import HistoryEntry

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from forkd._async.sandbox import AsyncSandbox


class AsyncExploring(AsyncGuest):
    async def explore(
        self,
        candidates: Iterable[Candidate],
        attempt: Callable[[AsyncSandbox, Candidate], Awaitable[object]],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        timeout: float | None = None,
        good_enough: GoodEnough = None,
        adopt: bool = True,
        **options: Unpack[SpawnOptions],
    ) -> Exploration[Candidate]:
        """Call `attempt(child, candidate)` in a fork for each, and become the best child.

        The highest score wins, and a tie goes to the first. None or an exception is a failure,
        and if all fail nothing changes. `timeout` is for each attempt. A score that reaches
        `good_enough`, a number or a test, stops the others. The children have no network and
        read-only volumes, unless `options` such as `network` say otherwise.
        """
        async with AsyncExplorer(candidates, concurrency, timeout, good_enough, options) as each:
            result, best = await each.run(cast("AsyncSandbox", self), attempt)
            if best and adopt:
                await self.adopt(best)
        return result

    async def explore_repo(
        self,
        repo: StrPath,
        commands: Iterable[Command],
        score: Callable[[AsyncSandbox, str], Awaitable[object]] | None = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        timeout: float | None = None,
        good_enough: GoodEnough = None,
        **options: Unpack[SpawnOptions],
    ) -> Exploration[Command]:
        """Run each command in a fork that has a copy of this machine's git repository `repo`.

        What each changed comes back as the git branch `attempt.branch`. If the command succeeds,
        `score(child, folder)` judges it. Neither the working tree nor this sandbox changes.
        """
        copy = AsyncRepoCopy(await blocking(lambda: _git.Repo(repo)))
        listed = _calls.commands_of(commands)

        async def attempt(child: AsyncSandbox, index: int) -> object:
            env = {"FORKD_ATTEMPT": str(index)}
            result = await child.commands.run(listed[index], 0, cwd=copy.folder, env=env)
            await copy.bring_back(child, index)
            if result.exit_code:
                return None
            return await settled(score(child, str(copy.folder))) if score else 1

        indexes = range(len(listed))
        async with AsyncExplorer(indexes, concurrency, timeout, good_enough, options) as each:
            [base] = await each.fork(cast("AsyncSandbox", self), 1)
            await copy.check_out(base)
            result = cast("Exploration[Command]", (await each.run(base, attempt))[0])
        for tried in result.attempts:
            tried.candidate, tried.branch = listed[tried.index], copy.branches.get(tried.index)
        return result

    async def adopt(self, other: AsyncSandbox | str) -> None:
        """Take another sandbox's memory and disk, and kill that. Its own id and settings stay."""
        other_id = other if isinstance(other, str) else other.id
        await self._client.send(_calls.adopt(self.id, other_id))
        _leases.release([other_id])

    async def history(self) -> list[HistoryEntry]:
        """Fetch the commands and code that it has run, the oldest first."""
        return await self._client.send(_calls.history(self.id))

    async def undo(self, steps: int = 1, *, before: HistoryEntry | int | None = None) -> None:
        """Go back to before its last `steps` commands and evals, or to `before` any one.

        Memory, processes and files go back, and volumes do not. It needs `checkpoints`.
        """
        index = before.index if isinstance(before, HistoryEntry) else before
        await self._client.send(_calls.undo(self.id, steps, index))
