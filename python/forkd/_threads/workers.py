"""Threads that wait for more work when theirs is done.

A thread that has used OpenSSL holds one of its locks while it ends, after `join()` has returned.
An `os.fork()` at that moment gives a child that hangs. So these threads never end.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from queue import SimpleQueue
from typing import TypeVar

Value = TypeVar("Value")
_Inbox = SimpleQueue[Callable[[], object]]

_idle: deque[_Inbox] = deque()


def submit(function: Callable[[], Value]) -> Future[Value]:
    future: Future[Value] = Future()
    start(lambda: fulfil(future, function))
    return future


def fulfil(future: Future[Value], function: Callable[[], Value]) -> None:
    """Run it on this thread, unless the future was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def start(work: Callable[[], object]) -> None:
    """It runs in an empty context, and the interpreter's exit does not wait for it."""
    try:
        _idle.pop().put(work)
    except IndexError:
        inbox = _Inbox()
        inbox.put(work)
        threading.Thread(target=_serve, args=[inbox], name="forkd", daemon=True).start()


def _serve(inbox: _Inbox) -> None:
    while True:
        Context().run(inbox.get())
        _idle.append(inbox)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
