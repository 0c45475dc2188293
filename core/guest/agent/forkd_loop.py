"""The one event loop on which top-level `await` runs. asyncio is imported only when needed."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections.abc import Coroutine
from typing import Any


class Loop:
    def __init__(self) -> None:
        self.asyncio: Any = None
        self.loop: Any = None
        # Once it is used, the loop also runs between calls.
        self.used = False
        self.cell: Any = None

    def adapt(self, asyncio: Any) -> None:
        """Let asyncio.run and asyncio.create_task work at the top level, with or without await."""
        if not hasattr(asyncio, "create_task"):  # the user's own module of that name
            return
        self.asyncio = asyncio
        plain_run, plain_create_task = asyncio.run, asyncio.create_task

        @functools.wraps(plain_run)
        def run(main: Any, **options: Any) -> Any:
            running = asyncio._get_running_loop()
            if not on_main_thread() or (running and asyncio.current_task() is not self.cell):
                return plain_run(main, **options)
            if running:
                asyncio._leave_task(running, self.cell)
                asyncio._set_running_loop(None)
            try:
                return plain_run(main, **options)
            finally:
                self.current()
                if running:
                    asyncio._set_running_loop(running)
                    asyncio._enter_task(running, self.cell)

        @functools.wraps(plain_create_task)
        def create_task(coro: Any, **options: Any) -> Any:
            if asyncio._get_running_loop() or not on_main_thread():
                return plain_create_task(coro, **options)
            self.used = True
            return self.current().create_task(coro, **options)

        asyncio.run, asyncio.create_task = run, create_task
        if on_main_thread():
            self.current()

    def current(self) -> Any:
        if self.asyncio is None:
            __import__("asyncio")
        if self.loop is None or self.loop.is_closed():
            self.loop = self.asyncio.new_event_loop()
        self.asyncio.set_event_loop(self.loop)
        return self.loop

    def complete(self, code: Coroutine[Any, Any, Any]) -> Any:
        """Run a call's code. An interrupt cancels it, and leaves other tasks alone."""
        loop, self.used = self.current(), True
        cell = self.cell = loop.create_task(outcome_of(code))
        cell.add_done_callback(lambda _: loop.stop())
        interrupted = False
        while not cell.done():
            try:
                loop.run_forever()
            except SystemExit:  # a task's, which has it as its result
                continue
            except KeyboardInterrupt:
                interrupted = True
                cell.cancel()
        self.cell = None
        value, error, context = cell.result()
        for variable, setting in context.items():
            variable.set(setting)
        if interrupted and isinstance(error, self.asyncio.CancelledError):
            error = KeyboardInterrupt().with_traceback(error.__traceback__)
        if error is not None:
            raise error
        return value

    def run_until_readable(self, descriptor: int) -> None:
        loop, readable = self.current(), []

        def stop() -> None:
            readable.append(True)
            loop.stop()

        loop.add_reader(descriptor, stop)
        try:
            while not readable:
                with contextlib.suppress(SystemExit):
                    loop.run_forever()
        finally:
            loop.remove_reader(descriptor)


async def outcome_of(code: Coroutine[Any, Any, Any]) -> tuple[Any, Any, contextvars.Context]:
    """A task that raised SystemExit or KeyboardInterrupt would break out of the loop."""
    try:
        return await code, None, contextvars.copy_context()
    except BaseException as error:
        return None, error, contextvars.copy_context()


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
