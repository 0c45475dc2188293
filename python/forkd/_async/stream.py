"""The output of one process, over as many connections as it takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from forkd._async.channel import AsyncChannel
from forkd._async.client import AsyncClient, AsyncRetries
from forkd._asyncio.concurrency import Lock
from forkd._errors import ForkdError, GapError, WaitTimeoutError
from forkd._output import MAX_KEPT_BYTES, Reader
from forkd._records import ProcessInfo
from forkd._results import Chunk

_ACK_BYTES = 256 << 10
# A connection that lasted this long had worked, and its failure is a new one.
_STEADY_SECS = 30


class AsyncStream:
    """It is connected only while someone reads, so a process that nobody reads is not held up."""

    def __init__(self, client: AsyncClient, sandbox_path: str, process: ProcessInfo) -> None:
        self.reader = Reader(is_code=process.kind == "code")
        self._client = client
        self._path = sandbox_path + "/stream"
        self._process = process
        self._channel: AsyncChannel | None = None
        self._acknowledged = 0
        self._readers: list[None] = []  # a count that threads can share
        self._receiving = Lock()

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._readers.append(None)
        try:
            yield
        finally:
            self._readers.pop()
            if not self._readers:
                self._hang_up()

    async def fill(self, deadline: float | None = None) -> bool:
        """Wait for something to take. Return False if the process has ended and all is taken."""
        while not self.reader.backlog and self.reader.ending is None:
            async with self._receiving:
                if not self.reader.backlog and self.reader.ending is None:
                    await self._receive(deadline)
        return bool(self.reader.backlog)

    async def next(self, deadline: float | None = None) -> Chunk | GapError | None:
        while await self.fill(deadline):
            with suppress(IndexError):  # another thread was quicker
                return self.reader.take()
        return None

    async def read_ahead(self) -> None:
        """Buffer the output of a process that answers as it reads, unless someone else reads it."""
        with self.reading(), suppress(ForkdError):  # the next reader meets the error again
            while len(self._readers) == 1 and self.reader.backlog_bytes < MAX_KEPT_BYTES:
                async with self._receiving:
                    if self.reader.ending is not None:
                        return
                    await self._receive(None)

    async def _receive(self, deadline: float | None) -> None:
        retries = AsyncRetries(self._client.patience)
        while True:
            began = time.monotonic()
            try:
                return await self._receive_once(deadline)
            except WaitTimeoutError:
                raise
            except ForkdError as error:
                if self._channel and time.monotonic() - began > _STEADY_SECS:
                    retries.reset()
                self._hang_up()
                await retries.pause_after(error, deadline)
            except BaseException:  # which may have come between a message and its offset
                self._hang_up()
                raise

    async def _receive_once(self, deadline: float | None) -> None:
        channel = self._channel or await self._attach()
        if self.reader.offset - self._acknowledged >= _ACK_BYTES:
            self._acknowledged = self.reader.offset
            await channel.send({"type": "ack", "offset": self._acknowledged})
        while True:
            left = None if deadline is None else deadline - time.monotonic()
            message = await channel.receive(left) if left is None or left > 0 else None
            if message is None:
                raise WaitTimeoutError(f"the process {self._process.id} is still running")
            if isinstance(message, bytes) or message["type"] != "attached":
                self.reader.receive(message)
                return

    async def _attach(self) -> AsyncChannel:
        channel = self._channel = await self._client.channel(self._path)
        self._acknowledged = self.reader.offset
        process = {"process": self._process.id, "epoch": self._process.epoch}
        await channel.send({"type": "attach", **process, "offset": self.reader.offset, "ack": True})
        return channel

    def _hang_up(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()
