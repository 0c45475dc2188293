"""Waiting, and doing several things at once, with threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from queue import SimpleQueue
from threading import Lock
from typing import Generic, TypeVar

from forkd._threads.scopes import Interrupted, Scope, interruptible, shielded

__all__ = ["Interrupted", "Lock", "Scope", "interruptible", "shielded"]

Value = TypeVar("Value")

# How long interrupted threads get to stop their commands. One may be busy in the user's own code.
GRACE_SECS = 5


class Startable:
    """Starts when it is made."""

    def _begin(self, start: Callable[[], None]) -> None:
        start()

    def _started(self) -> None:
        pass


class Mailbox(Generic[Value]):
    def __init__(self) -> None:
        self._items: SimpleQueue[tuple[Value] | None] = SimpleQueue()

    def put(self, item: Value) -> None:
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


def settled(value: Value) -> Value:
    return value


def blocking(function: Callable[[], Value]) -> Value:
    return function()


def gather(functions: Sequence[Callable[[], Value]], concurrency: int) -> list[Value]:
    threads = ThreadPoolExecutor(concurrency, thread_name_prefix="forkd")
    scope = Scope()
    futures: list[Future[Value]] = []
    try:
        for function in functions:
            futures.append(threads.submit(copy_context().run, scope.run, function))
        return [future.result() for future in futures]
    except BaseException:
        under_way = [future for future in futures if not future.cancel()]
        scope.interrupt()
        wait(under_way, GRACE_SECS)
        raise
    finally:
        threads.shutdown(wait=False)


@contextmanager
def background(function: Callable[[], object]) -> Iterator[None]:
    """Run it beside the block, and interrupt it at the block's end. It must not fail."""
    scope = Scope()

    def work() -> None:
        with suppress(Interrupted):
            scope.run(function)

    thread = threading.Thread(target=work, name="forkd", daemon=True)
    thread.start()
    try:
        yield
    finally:
        scope.interrupt()
        thread.join(GRACE_SECS)
