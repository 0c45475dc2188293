"""The part of a sandbox that tries several paths, compares them, and goes back."""

import os
from collections.abc import Awaitable, Callable, Iterable
from operator import itemgetter
from typing import Any, cast
from urllib.parse import urlencode

from typing_extensions import Self, Unpack

from forkd import _git, _leases
from forkd._async.explorer import DEFAULT_CONCURRENCY, AsyncExplorer, GoodEnough
from forkd._async.guest import AsyncGuest
from forkd._async.lifecycle import AsyncLifecycle
from forkd._async.repo import AsyncRepoCopy
from forkd._asyncio.concurrency import blocking, settled
from forkd._attempts import Candidate, Exploration
from forkd._calls import Command, StrPath, given
from forkd._errors import UsageError
from forkd._options import SpawnOptions
from forkd._records import Change, HistoryEntry, OutboxItem
from forkd._wire import Call, Json

Patterns = str | Iterable[str]


def _name_of(sandbox: AsyncGuest | str) -> str:
    return sandbox if isinstance(sandbox, str) else sandbox.id


def _scope(path: StrPath, exclude: Patterns) -> Json:
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    return {"path": os.fspath(path), "exclude": patterns}


class AsyncExploring(AsyncLifecycle):
    async def explore(
        self,
        candidates: Iterable[Candidate],
        attempt: Callable[[Self, Candidate], Awaitable[object]],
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
        async with AsyncExplorer(
            self, candidates, concurrency, timeout, good_enough, options
        ) as each:
            result, best = await each.run(attempt)
            if best and adopt:
                await self.adopt(best)
                result.outbox.extend(await self._release_outbox())
        return result

    async def explore_repo(
        self,
        repo: StrPath,
        commands: Iterable[Command],
        score: Callable[[Self, str], Awaitable[object]] | None = None,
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
        if isinstance(commands, str):
            raise UsageError("commands is a list with one for each attempt, such as [command] * 4")
        copy = AsyncRepoCopy(await blocking(lambda: _git.Repo(repo)))
        listed = list(commands)

        async def attempt(child: Self, index: int) -> object:
            env = {"FORKD_ATTEMPT": str(index)}
            result = await child.commands.run(listed[index], 0, cwd=copy.directory, env=env)
            await copy.bring_back(child, index)
            if result.exit_code:
                return None
            return await settled(score(child, str(copy.directory))) if score else 1

        indexes = range(len(listed))
        async with AsyncExplorer(self, indexes, concurrency, timeout, good_enough, options) as each:
            await copy.check_out(await each.fork_source(), path)
            by_index, best = await each.run(attempt)
            if best:
                by_index.outbox.extend(await self._release_outbox(best.id))
        result = cast("Exploration[Command]", by_index)
        for tried in result.attempts:
            tried.candidate, tried.branch = listed[tried.index], copy.branches.get(tried.index)
        return result

    async def _release_outbox(self, source: str | None = None) -> list[OutboxItem]:
        """A tentative sandbox releases nothing, since it has yet to win itself."""
        info = await self.info()
        return [] if info.tentative else await self.outbox.release(source)

    async def adopt(self, other: AsyncGuest | str) -> None:
        """Take another sandbox's memory and disk, and kill that. Its own id and settings stay."""
        call = Call[Any](
            "POST", self._path + "/adopt", {"from": _name_of(other)}, long=True, is_repeatable=True
        )
        await self._client.send(call)
        _leases.release([_name_of(other)])

    async def diff(
        self,
        path: StrPath = "/",
        *,
        against: AsyncGuest | str | None = None,
        exclude: Patterns = (),
    ) -> list[Change]:
        """List what differs in a directory from another sandbox, a tag, or where this one began.

        It skips `.git`, what git ignores, and the patterns in `exclude`.
        """
        fields = _scope(path, exclude) | ({} if against is None else {"against": _name_of(against)})
        query = urlencode(fields, doseq=True, errors="surrogateescape")
        call = Call[Any]("GET", f"{self._path}/diff?{query}", long=True)
        return await self._client.send(call.into_list(Change))

    async def merge(
        self, child: AsyncGuest | str, path: StrPath = "/", *, exclude: Patterns = ()
    ) -> list[Change]:
        """Make the changes that `child` has made to a directory, line by line, and list them.

        If any conflicts, nothing changes, and the ConflictError has `conflicts`.
        """
        body = {"from": _name_of(child), **_scope(path, exclude)}
        call = Call[Any]("POST", self._path + "/merge", body, long=True)
        return await self._client.send(call.then(itemgetter("applied")).into_list(Change))

    async def history(self) -> list[HistoryEntry]:
        """Fetch the commands and code that it has run, the oldest first."""
        return await self._client.send(Call("GET", self._path + "/history").into_list(HistoryEntry))

    async def undo(self, steps: int = 1, *, before: HistoryEntry | int | None = None) -> None:
        """Go back to before its last `steps` commands and evals, or to `before` any one.

        Memory, processes and files go back, and volumes do not. It needs `checkpoints`.
        """
        index = before.index if isinstance(before, HistoryEntry) else before
        await self._post("/undo", given({"steps": None if steps == 1 else steps, "before": index}))
