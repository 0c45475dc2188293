"""Waiting, and doing several things at once, with threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from threading import Lock
from typing import Generic, TypeVar

from forkd._threads import workers
from forkd._threads.scopes import Interrupted, Scope, interruptible, shielded

__all__ = ["Lock", "interruptible", "shielded"]

Value = TypeVar("Value")

# How long interrupted threads get to stop their commands. One may be busy in the user's own code.
GRACE_SECS = 5
# How long an interrupted start gets to finish, before it is interrupted too.
FINISH_SECS = 2


class Startable:
    """Starts when it is made."""

    def _begin(self, start: Callable[[], None]) -> None:
        start()

    def _started(self) -> None:
        pass


class Puller(Generic[Value]):
    """Takes a generator's items, until any thread closes it."""

    def __init__(self, items: Generator[Value, None, None]) -> None:
        self._items = items
        self._lock = Lock()
        self._scope = Scope()
        self.is_closed = False

    def next(self) -> Value | None:
        try:
            with self._lock:
                return self._scope.run(lambda: next(self._items, None))
        except Interrupted:
            if self.is_closed:
                return None
            raise

    def close(self) -> None:
        self.is_closed = True
        self._scope.interrupt()
        with self._lock:
            self._items.close()


class Queue(Generic[Value]):
    """As asyncio's: a wait for an item can be interrupted."""

    def __init__(self) -> None:
        self._items: SimpleQueue[tuple[Value] | None] = SimpleQueue()

    def put_nowait(self, item: Value) -> None:
        self._items.put((item,))

    def get(self) -> Value:
        with interruptible(lambda: self._items.put(None)):
            item = self._items.get()
        if item is None:
            raise Interrupted
        return item[0]


def sleep(seconds: float) -> None:
    woken = threading.Event()
    with interruptible(woken.set):
        if woken.wait(seconds):
            raise Interrupted


def undoable(function: Callable[[], Value], undo: Callable[[Value], object]) -> Value:
    """An interrupt lets it finish and then undoes it, since only its result says what it began."""
    future: Future[Value] = Future()
    scope, over = Scope(), Queue[None]()

    def work() -> None:
        workers.fulfil(future, lambda: scope.run(function))
        over.put_nowait(None)

    def clean_up() -> None:
        if future.cancel():
            return
        wait([future], FINISH_SECS)
        scope.interrupt()
        if not future.exception():
            undo(future.result())

    sleep(0)  # which raises in a scope that is interrupted already
    try:
        workers.start(work)
        over.get()
    except BaseException:
        # On a thread, which another Ctrl-C does not reach and the interpreter's exit waits for.
        cleaner = ThreadPoolExecutor(1, thread_name_prefix="forkd")
        cleaned = cleaner.submit(Context().run, clean_up)
        cleaner.shutdown(wait=False)
        wait([cleaned])
        raise
    return future.result()


def settled(value: Value) -> Value:
    return value


def blocking(function: Callable[[], Value]) -> Value:
    return function()


def gather(functions: Sequence[Callable[[], Value]], concurrency: int) -> list[Value]:
    scope = Scope()
    futures = [Future[Value]() for _ in functions]
    waiting = deque(
        (future, partial(copy_context().run, scope.run, function))
        for future, function in zip(futures, functions, strict=True)
    )

    def work() -> None:
        with suppress(IndexError):
            while True:
                workers.fulfil(*waiting.popleft())

    try:
        for _ in range(min(concurrency, len(functions))):
            workers.start(work)
        return [future.result() for future in futures]
    except BaseException:
        under_way = [future for future in futures if not future.cancel()]
        scope.interrupt()
        wait(under_way, GRACE_SECS)
        raise


@contextmanager
def background(function: Callable[[], object]) -> Iterator[None]:
    """Run it beside the block, and interrupt it at the block's end. It must not fail."""
    scope = Scope()
    done = workers.submit(lambda: scope.run(function))
    try:
        yield
    finally:
        scope.interrupt()
        wait([done], GRACE_SECS)
