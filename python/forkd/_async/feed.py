"""An open stream of changes: a watched directory's, or the daemon's."""

import os
from collections.abc import AsyncGenerator, Callable
from typing import Generic, TypeVar

from typing_extensions import Self

from forkd._async.client import AsyncClient
from forkd._async.interrupts import AsyncOnInterrupt
from forkd._asyncio.concurrency import Puller
from forkd._errors import ControllerError, GapError, WaitTimeoutError
from forkd._wire import Json

Item = TypeVar("Item")


class AsyncFeed(Generic[Item]):
    """An iterator that misses nothing from the moment it was made. Close it, from anywhere."""

    def __init__(self, messages: AsyncGenerator[Json, None], parse: Callable[[Json], Item]) -> None:
        self._messages = Puller(messages)
        self._parse = parse
        self._owner_pid = os.getpid()

    async def _ready(self) -> Self:
        async with AsyncOnInterrupt(self.close):
            await self._messages.next()
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        if message := await self._messages.next():
            return self._parse(message)
        if self._messages.is_closed:
            raise StopAsyncIteration
        raise GapError("this feed ended at an earlier error or interrupt: open another")

    async def close(self) -> None:
        if self._owner_pid == os.getpid():
            await self._messages.close()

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
