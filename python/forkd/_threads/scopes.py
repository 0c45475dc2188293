"""Cancellation for threads. Ctrl-C reaches only the main one, which passes it on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")


class Interrupted(BaseException):
    """Raised in a call whose scope was interrupted. As with Ctrl-C, it is no Exception."""


class Scope:
    """Work, on any number of threads, that can be interrupted wherever it waits in forkd."""

    def __init__(self) -> None:
        self.interrupted = False
        self._lock = threading.RLock()
        self._wakers: dict[object, Callable[[], object]] = {}

    def run(self, function: Callable[[], Value]) -> Value:
        with interruptible(self.interrupt):
            return _run_in(self, function)

    def interrupt(self) -> None:
        with self._lock:
            self.interrupted = True
            for wake in list(self._wakers.values()):
                wake()


_current: ContextVar[Scope | None] = ContextVar("forkd_scope", default=None)


@contextmanager
def interruptible(wake: Callable[[], object]) -> Iterator[None]:
    """`wake` must make the block fail or return, from another thread."""
    scope, key = _current.get(), object()
    if scope is None:
        yield
        return
    with scope._lock:
        if scope.interrupted:
            raise Interrupted
        scope._wakers[key] = wake
    try:
        yield
    except Exception:
        if scope.interrupted:
            raise Interrupted from None
        raise
    finally:
        with scope._lock:
            del scope._wakers[key]


def shielded(function: Callable[[], Value]) -> Value:
    """Clean up, even though the work was interrupted. It must be safe to repeat."""
    try:
        return _run_in(None, function)
    except KeyboardInterrupt:
        with suppress(Exception):
            _run_in(None, function)
        raise


def _run_in(scope: Scope | None, function: Callable[[], Value]) -> Value:
    token = _current.set(scope)
    try:
        return function()
    finally:
        _current.reset(token)
