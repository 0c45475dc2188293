"""The part of a sandbox that tries several paths, compares them, and goes back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, cast

from forkd import _exploring_calls, _git, _leases
from forkd._async.explorer import DEFAULT_CONCURRENCY, AsyncExplorer, GoodEnough
from forkd._async.guest import AsyncGuest
from forkd._async.repo import AsyncRepoCopy
from forkd._asyncio.concurrency import blocking, settled
from forkd._attempts import Candidate, Exploration
from forkd._calls import Command, StrPath
from forkd._exploring_calls import Patterns
from forkd._options import SpawnOptions
from forkd._records import Change, HistoryEntry, OutboxItem

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from forkd._async.sandbox import AsyncSandbox


def _name_of(sandbox: AsyncSandbox | str) -> str:
    return sandbox if isinstance(sandbox, str) else sandbox.id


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

        `attempt` returns a score, or `(score, value)`. The highest wins, True is 1, and a tie goes
        to the first. False, None, NaN, an infinity or an exception is a failure, and if all fail
        nothing changes. `timeout` is for each attempt. A score that reaches
        `good_enough`, a number or a test, stops the others. The children have no network and
        read-only volumes, unless `options` such as `network` say otherwise. The winner's outbox
        is released once it is adopted.
        """
        async with AsyncExplorer(candidates, concurrency, timeout, good_enough, options) as each:
            result, best = await each.run(cast("AsyncSandbox", self), attempt)
            if best and adopt:
                await self.adopt(best)
                result.outbox.extend(await self._release_outbox())
        return result

    async def explore_repo(
        self,
        repo: StrPath,
        commands: Iterable[Command],
        score: Callable[[AsyncSandbox, str], Awaitable[object]] | None = None,
        *,
        path: StrPath | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        timeout: float | None = None,
        good_enough: GoodEnough = None,
        **options: Unpack[SpawnOptions],
    ) -> Exploration[Command]:
        """Run each command in a fork that has a copy of this machine's git repository `repo`.

        What each changed comes back as the git branch `attempt.branch`. If the command succeeds,
        `score(child, directory)` judges it. Neither the working tree nor this sandbox changes, and
        the winner's outbox is released under this sandbox's network policy.

        The copy goes to `path` in the guest. By default that is the working directory if it holds
        this project already, and else `repo` in it.
        """
        copy = AsyncRepoCopy(await blocking(lambda: _git.Repo(repo)))
        listed = _exploring_calls.commands_of(commands)

        async def attempt(child: AsyncSandbox, index: int) -> object:
            env = {"FORKD_ATTEMPT": str(index)}
            result = await child.commands.run(listed[index], 0, cwd=copy.directory, env=env)
            await copy.bring_back(child, index)
            if result.exit_code:
                return None
            return await settled(score(child, str(copy.directory))) if score else 1

        indexes = range(len(listed))
        async with AsyncExplorer(indexes, concurrency, timeout, good_enough, options) as each:
            [base] = await each.fork(cast("AsyncSandbox", self), 1)
            await copy.check_out(base, path)
            by_index, best = await each.run(base, attempt)
            if best:
                by_index.outbox.extend(await self._release_outbox(best.id))
        result = cast("Exploration[Command]", by_index)
        for tried in result.attempts:
            tried.candidate, tried.branch = listed[tried.index], copy.branches.get(tried.index)
        return result

    async def _release_outbox(self, source: str | None = None) -> list[OutboxItem]:
        """A tentative sandbox releases nothing, since it has yet to win itself."""
        info = await cast("AsyncSandbox", self).info()
        return [] if info.tentative else await self.outbox.release(source)

    async def adopt(self, other: AsyncSandbox | str) -> None:
        """Take another sandbox's memory and disk, and kill that. Its own id and settings stay."""
        await self._client.send(_exploring_calls.adopt(self.id, _name_of(other)))
        _leases.release([_name_of(other)])

    async def diff(
        self,
        path: StrPath = "/",
        *,
        against: AsyncSandbox | str | None = None,
        exclude: Patterns = (),
    ) -> list[Change]:
        """List what differs in a directory from another sandbox, a tag, or where this one began.

        It skips `.git`, what git ignores, and the patterns in `exclude`.
        """
        other = None if against is None else _name_of(against)
        return await self._client.send(_exploring_calls.diff(self.id, path, other, exclude))

    async def merge(
        self, child: AsyncSandbox | str, path: StrPath = "/", *, exclude: Patterns = ()
    ) -> list[Change]:
        """Make the changes that `child` has made to a directory, line by line, and list them.

        If any conflicts, nothing changes, and the ConflictError has `conflicts`.
        """
        call = _exploring_calls.merge(self.id, _name_of(child), path, exclude)
        return await self._client.send(call)

    async def history(self) -> list[HistoryEntry]:
        """Fetch the commands and code that it has run, the oldest first."""
        return await self._client.send(_exploring_calls.history(self.id))

    async def undo(self, steps: int = 1, *, before: HistoryEntry | int | None = None) -> None:
        """Go back to before its last `steps` commands and evals, or to `before` any one.

        Memory, processes and files go back, and volumes do not. It needs `checkpoints`.
        """
        index = before.index if isinstance(before, HistoryEntry) else before
        await self._client.send(_exploring_calls.undo(self.id, steps, index))
