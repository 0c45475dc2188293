"""Waiting, and doing several things at once, with asyncio."""

import asyncio
import inspect
from asyncio import Lock, Queue, sleep
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar, cast

from forkd._asyncio.starting import Startable
from forkd._threads import scopes, workers
from forkd._threads.concurrency import FINISH_SECS, GRACE_SECS

__all__ = ["Lock", "Queue", "Startable", "sleep"]

Value = TypeVar("Value")

# The loop holds its tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


class Puller(Generic[Value]):
    """Takes a generator's items. A cancelled wait, as in wait_for(), loses none."""

    def __init__(self, items: AsyncGenerator[Value, None]) -> None:
        self._items = items
        self._lock = Lock()
        self._pending: asyncio.Task[Value | None] | None = None
        self.is_closed = False

    async def next(self) -> Value | None:
        async with self._lock:
            if self.is_closed:
                return None
            task = self._pending = self._pending or _spawn(lambda: anext(self._items, None))
            await asyncio.wait([task])
            self._pending = None
            return None if task.cancelled() else task.result()

    async def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            if self._pending:
                self._pending.add_done_callback(_retrieve)
                await _stop([self._pending])
            await self._items.aclose()


def interruptible(wake: Callable[[], object]) -> AbstractContextManager[None]:
    """Every await is."""
    return nullcontext()


async def shielded(function: Callable[[], Awaitable[Value]]) -> Value:
    """Clean up, even if the task is cancelled again."""
    task = _spawn(function)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.add_done_callback(_retrieve)
        await asyncio.wait([task], timeout=GRACE_SECS)  # the loop may end with this task
        raise


async def undoable(
    function: Callable[[], Awaitable[Value]], undo: Callable[[Value], Awaitable[object]]
) -> Value:
    """Cancellation lets it finish and then undoes it, since only its result says what it began."""
    task = _spawn(function)

    async def clean_up() -> None:
        await asyncio.wait([task], timeout=FINISH_SECS)
        await _stop([task])
        if not (task.cancelled() or task.exception()):
            await undo(task.result())

    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.add_done_callback(_retrieve)
        await shielded(clean_up)
        raise


async def settled(value: Awaitable[Value] | Value) -> Value:
    return cast("Value", await value if inspect.isawaitable(value) else value)


async def blocking(function: Callable[[], Value]) -> Value:
    """Run it on a thread of its own, where cancellation reaches its calls to the daemon."""
    scope = scopes.Scope()
    future = asyncio.wrap_future(workers.submit(lambda: scope.run(function)))
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        future.add_done_callback(_retrieve)
        scope.interrupt()
        await asyncio.wait([future], timeout=GRACE_SECS)
        raise
    return future.result()


async def gather(
    functions: Sequence[Callable[[], Awaitable[Value]]], concurrency: int
) -> list[Value]:
    slots = asyncio.Semaphore(concurrency)

    async def limited(function: Callable[[], Awaitable[Value]]) -> Value:
        async with slots:
            return await function()

    tasks = [asyncio.create_task(limited(function)) for function in functions]
    try:
        return [await asyncio.shield(task) for task in tasks]
    finally:
        await _stop(tasks)


class background:  # noqa: N801
    """Run it beside the block, and cancel it at the block's end. It must not fail."""

    def __init__(self, function: Callable[[], Awaitable[object]]) -> None:
        self._function = function

    async def __aenter__(self) -> None:
        self._task = _spawn(self._function)

    async def __aexit__(self, *_: object) -> None:
        await _stop([self._task])


def _spawn(function: Callable[[], Awaitable[Value]]) -> asyncio.Task[Value]:
    async def work() -> Value:
        return await function()

    task = asyncio.create_task(work())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def _stop(tasks: Sequence[asyncio.Task[Any]]) -> None:
    if under_way := [task for task in tasks if task.cancel()]:
        await asyncio.wait(under_way)


def _retrieve(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()
