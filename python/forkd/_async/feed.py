"""An open stream of changes: a watched folder's, or the daemon's."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from forkd._async.client import AsyncClient
from forkd._asyncio.concurrency import Interrupted, Lock, Scope
from forkd._errors import ControllerError, WaitTimeoutError
from forkd._wire import Json

if TYPE_CHECKING:
    from typing_extensions import Self

Item = TypeVar("Item")


class AsyncFeed(Generic[Item]):
    """An iterator that misses nothing from the moment it was made. Close it, from anywhere."""

    def __init__(self, messages: AsyncGenerator[Json, None], parse: Callable[[Json], Item]) -> None:
        self._messages = messages
        self._parse = parse
        self._scope = Scope()
        self._reading = Lock()
        self._is_closed = False

    async def _ready(self) -> Self:
        await self._next_message()
        return self

    async def _next_message(self) -> Json | None:
        async with self._reading:
            return await self._scope.run(lambda: anext(self._messages, None))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            message = await self._next_message()
        except Interrupted:
            if not self._is_closed:
                raise
            message = None
        if message is None:
            raise StopAsyncIteration
        return self._parse(message)

    async def close(self) -> None:
        self._is_closed = True
        self._scope.interrupt()
        async with self._reading:
            await self._messages.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def event_messages(client: AsyncClient, timeout: float | None) -> AsyncGenerator[Json, None]:
    channel = await client.channel("/v1/events")
    try:
        while (message := await channel.receive(timeout)) is not None:
            if isinstance(message, bytes):
                raise ControllerError(200, message, channel.url)
            yield message
        raise WaitTimeoutError(f"nothing happened for {timeout} s")
    finally:
        channel.close()
