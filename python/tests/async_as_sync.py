"""Drives the async client from plain code, so that one test covers both clients."""

import asyncio
import inspect
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import forkd


class Driver:
    def __init__(self, loop):
        self.loop = loop

    def run(self, function):
        """Call it on the loop. Ctrl-C cancels its task, as in asyncio.run."""
        over = threading.Event()

        async def work():
            try:
                value = function()
                return await value if inspect.isawaitable(value) else value
            finally:
                over.set()

        try:
            future = asyncio.run_coroutine_threadsafe(work(), self.loop)
            return self.wrap(future.result())
        except KeyboardInterrupt:
            future.cancel()
            over.wait()
            raise

    def wrap(self, value):
        if type(value) in (list, tuple):
            return type(value)(map(self.wrap, value))
        is_async = type(value).__name__.startswith("Async") or inspect.ismethod(value)
        return Proxy(self, value) if is_async else value


class Proxy:
    def __init__(self, driver, target):
        self._driver, self._target = driver, target

    def __getattr__(self, name):
        return self._driver.wrap(getattr(self._target, name))

    def __call__(self, *args, **keywords):
        args = [each._target if isinstance(each, Proxy) else each for each in args]
        return self._driver.run(lambda: self._target(*args, **keywords))

    def __enter__(self):
        return self._driver.run(self._target.__aenter__)

    def __exit__(self, *failure):
        return self._driver.run(lambda: self._target.__aexit__(*failure))

    def __getitem__(self, index):
        return self._driver.wrap(self._target[index])

    def __len__(self):
        return len(self._target)

    def __next__(self):
        return self._driver.run(lambda: anext(self._target))

    def __iter__(self):
        if not hasattr(self._target, "__aiter__"):
            yield from self._driver.wrap(list(self._target))
            return
        items = aiter(self._target)
        try:
            while (item := self._driver.run(lambda: anext(items, None))) is not None:
                yield item
        finally:
            if hasattr(items, "aclose") and self._driver.loop.is_running():
                self._driver.run(items.aclose)


@contextmanager
def async_api():
    loop = asyncio.new_event_loop()
    complaints = []
    loop.set_exception_handler(lambda _, context: complaints.append(context))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    driver = Driver(loop)
    try:
        yield SimpleNamespace(
            Sandbox=Proxy(driver, forkd.AsyncSandbox),
            Snapshot=Proxy(driver, forkd.AsyncSnapshot),
            Volume=Proxy(driver, forkd.AsyncVolume),
        )
        driver.run(loop.shutdown_asyncgens)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
    assert complaints == []
