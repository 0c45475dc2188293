"""The processes that a group of sandboxes runs, read all at once."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from typing_extensions import Self

from forkd._async.handle import AsyncHandle
from forkd._async.interrupts import AsyncOnInterrupt
from forkd._async.lifecycle import Child
from forkd._async.many import outcomes
from forkd._asyncio.concurrency import Queue, background, shielded
from forkd._results import Chunk

Started = TypeVar("Started", bound=AsyncHandle)
Result = TypeVar("Result")


class AsyncProcessGroup(Generic[Child, Started, Result]):
    """Leaving its `with` block kills the processes.

    `processes` has one for each child, or the exception that kept it from starting.
    """

    def __init__(
        self, children: Sequence[Child], wait: Callable[[Started], Awaitable[Result]]
    ) -> None:
        self.processes: list[Started | Exception] = []
        self._children = children
        self._wait = wait

    @staticmethod
    async def _start(
        children: Sequence[Child],
        start: Callable[[Child], Awaitable[Started]],
        wait: Callable[[Started], Awaitable[Result]],
    ) -> AsyncProcessGroup[Child, Started, Result]:
        group = AsyncProcessGroup(children, wait)

        async def start_one(child: Child) -> Started:
            process = await start(child)
            group.processes.append(process)  # for an interrupt to find
            return process

        async with AsyncOnInterrupt(group._abandon):
            group.processes = await outcomes(start_one, children)
        return group

    async def __aiter__(self) -> AsyncGenerator[tuple[Child, Chunk | Exception], None]:
        """Each child's output as it is written, and its error if it has one. Nothing is kept."""
        # A chunk stays with its process until it is taken, so leaving the loop loses none.
        news: Queue[tuple[int, Exception | None] | None] = Queue()
        taken: list[Queue[None]] = [Queue() for _ in self.processes]

        async def follow(index: int) -> None:
            try:
                stream = self._process(index)._stream
                with stream.reading():
                    while await stream.fill():
                        news.put_nowait((index, None))
                        await taken[index].get()
            except Exception as error:
                news.put_nowait((index, error))

        async def follow_all() -> None:
            await outcomes(follow, range(len(self.processes)))
            news.put_nowait(None)

        async with background(follow_all):
            while True:
                async with AsyncOnInterrupt(self._abandon):
                    latest = await news.get()
                if latest is None:
                    return
                index, error = latest
                item = error or self._process(index)._stream.reader.take()
                taken[index].put_nowait(None)
                yield self._children[index], item

    async def wait(self) -> list[Result | Exception]:
        """Wait for all to end. Results hold the output that no iteration has taken."""
        async with AsyncOnInterrupt(self._abandon):
            return await outcomes(
                lambda index: self._wait(self._process(index)), range(len(self.processes))
            )

    async def kill(self) -> None:
        """Kill every process, and only then raise the first failure, if there was one."""
        for outcome in await outcomes(lambda each: each.kill(), self._started()):
            if outcome is not None:
                raise outcome

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await shielded(self._abandon)

    def _process(self, index: int) -> Started:
        process = self.processes[index]
        if isinstance(process, Exception):
            raise process
        return process

    def _started(self) -> list[Started]:
        return [each for each in self.processes if not isinstance(each, Exception)]

    async def _abandon(self) -> None:
        await outcomes(lambda each: each._abandon(), self._started())
