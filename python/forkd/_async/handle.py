"""Reading and ending what runs in a guest, be it a command or code."""

import os
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from typing_extensions import Self

from forkd._async.client import AsyncClient, OnText
from forkd._async.interrupts import AsyncOnInterrupt
from forkd._async.stream import AsyncStream
from forkd._asyncio.concurrency import settled, shielded
from forkd._attempts import Transcript
from forkd._calls import given, segment
from forkd._errors import ForkdError, GapError, NotFoundError, RolledBackError, WaitTimeoutError
from forkd._process_calls import process_info
from forkd._records import ProcessInfo
from forkd._results import Chunk, Output
from forkd._wire import Call, Json

OnOutput = Callable[[Output], object]


class Owner(Protocol):
    """What a process needs of its sandbox."""

    id: str
    timeout: float
    _client: AsyncClient
    _path: str
    _transcript: Transcript | None


class AsyncHandle:
    """What commands and code share. Leaving its `with` block kills it."""

    def __init__(self, sandbox: Owner, process: ProcessInfo) -> None:
        self.id = process.id
        self._client = sandbox._client
        self._path = f"{sandbox._path}/processes/{segment(process.id)}"
        self._epoch = process.epoch
        self._stream = AsyncStream(sandbox._client, sandbox._path, process)
        self._has_ended = False
        self._owner_pid = os.getpid()

    @classmethod
    async def _start(cls, sandbox: Owner, **fields: Any) -> Self:
        path = sandbox._path + "/processes"
        call = Call("POST", path, given(fields), long=True, is_repeatable=True).then(process_info)
        handle = await sandbox._client.send(call.then(partial(cls, sandbox)), undo=cls._abandon)
        handle._stream.reader.transcript = sandbox._transcript
        return handle

    def _call(self, method: str, route: str = "", body: Json | None = None) -> Call[Json]:
        """The epoch makes it fail once the sandbox has been rolled back."""
        return Call(method, f"{self._path}{route}?epoch={self._epoch}", body, long=True)

    async def __aiter__(self) -> AsyncGenerator[Chunk, None]:
        """The output as it is written, from where the last reader stopped. None of it is kept."""
        with self._stream.reading():
            while True:
                async with AsyncOnInterrupt(self._abandon):
                    item = await self._stream.next()
                if item is None:
                    return
                if isinstance(item, GapError):
                    raise item
                yield item

    async def info(self) -> ProcessInfo:
        """Fetch whether it still runs, and else its exit code."""
        return await self._client.send(self._call("GET").then(process_info))

    async def kill(self) -> None:
        """End it and all that it started; code is interrupted. Its output can still be read."""
        if self._stream.reader.ending is None:
            with suppress(NotFoundError):
                await self._client.send(self._call("DELETE"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            await shielded(self._abandon)
        elif self._owner_pid == os.getpid():
            with suppress(RolledBackError):
                await self.kill()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    async def _wait(
        self,
        timeout: float | None,
        on_stdout: OnText | None,
        on_stderr: OnText | None,
        on_output: OnOutput | None = None,
    ) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        async with AsyncOnInterrupt(self._abandon):
            with self._stream.reading():
                while item := await self._next(deadline):
                    if isinstance(item, GapError):  # the result says `truncated`
                        continue
                    self._stream.reader.keep(item)
                    on_text = on_stdout if item.stream == "stdout" else on_stderr
                    if item.output is None and on_text and item.text:
                        await settled(on_text(item.text))
                    elif item.output is not None and on_output:
                        await settled(on_output(item.output))

    async def _next(self, deadline: float | None) -> Chunk | GapError | None:
        try:
            return await self._stream.next(None if self._has_ended else deadline)
        except WaitTimeoutError:
            if (await self.info()).running:
                raise
        self._has_ended = True  # and only its output is still on the way
        return await self._stream.next()

    async def _abandon(self) -> None:
        """Kill it on the way out. No error may hide the one that is being raised."""
        if self._stream.reader.ending is None and self._owner_pid == os.getpid():
            with suppress(ForkdError):
                await self._client.send(replace(self._call("DELETE"), long=False))
