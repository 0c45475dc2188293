"""Lets `await x` and `async with x` both start something."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from typing_extensions import Self

from forkd._errors import UsageError

Parameters = ParamSpec("Parameters")
Resource = TypeVar("Resource", bound=AbstractAsyncContextManager[Any])


class NotStartedError(UsageError, AttributeError):
    pass


class Startable:
    """Starts when it is awaited or entered, since a constructor cannot wait."""

    _start: Callable[[], Awaitable[None]] | None = None

    def _begin(self, start: Callable[[], Awaitable[None]]) -> None:
        self._start = start

    async def _started(self) -> Self:
        if start := self._start:
            self._start = None
            await start()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._started().__await__()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            kind = type(self).__name__
            if "id" not in vars(self):
                raise NotStartedError(f"this {kind} has not started: await it, or use `async with`")
            raise AttributeError(f"{kind!r} object has no attribute {name!r}", name=name, obj=self)


class Opening(Coroutine[Any, Any, Resource]):
    """A coroutine whose result `async with` enters."""

    def __init__(self, coroutine: Coroutine[Any, Any, Resource]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, Resource]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> Resource:
        self._resource = await self._coroutine
        await self._resource.__aenter__()
        return self._resource

    async def __aexit__(self, *failure: Any) -> None:
        await self._resource.__aexit__(*failure)


def opening(
    function: Callable[Parameters, Coroutine[Any, Any, Resource]],
) -> Callable[Parameters, Opening[Resource]]:
    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Opening[Resource]:
        return Opening(function(*args, **kwargs))

    if mark := getattr(inspect, "markcoroutinefunction", None):  # Python 3.12
        mark(call)
    return call
