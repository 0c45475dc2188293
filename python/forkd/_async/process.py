"""A command, or a piece of code, that runs in a guest."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from forkd._async.client import AsyncClient, AsyncRetries
from forkd._async.stream import AsyncStream
from forkd._asyncio.concurrency import Lock, background, settled, shielded
from forkd._errors import ForkdError, GapError, NotFoundError, RolledBackError, StdinClosedError
from forkd._local_files import as_bytes
from forkd._process_calls import ProcessCalls
from forkd._records import ProcessInfo
from forkd._results import Chunk, CommandResult, EvalResult, Output

if TYPE_CHECKING:
    from typing_extensions import Self

OnText = Callable[[str], object]
OnOutput = Callable[[Output], object]

_INPUT_BYTES = 512 << 10
# A process waits when it is 2 MiB ahead of its reader, and `cat` then takes no more input.
_HARMLESS_INPUT_BYTES = 256 << 10


class AsyncOnInterrupt:
    """Cleans up after Ctrl-C or cancellation, and after no mere error."""

    def __init__(self, clean_up: Callable[[], Awaitable[object]]) -> None:
        self._clean_up = clean_up

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not issubclass(kind, Exception):
            await shielded(self._clean_up)


class AsyncHandle:
    """What commands and code share. Leaving its `with` block kills it."""

    def __init__(self, client: AsyncClient, sandbox_id: str, process: ProcessInfo) -> None:
        self.id = process.id
        self._client = client
        self._calls = ProcessCalls(sandbox_id, process)
        self._stream = AsyncStream(client, sandbox_id, process)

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
        return await self._client.send(self._calls.info())

    async def kill(self) -> None:
        """End it and all that it started; code is interrupted. Its output can still be read."""
        if self._stream.reader.ending is None:
            with suppress(NotFoundError):
                await self._client.send(self._calls.kill())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            await shielded(self._abandon)
            return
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
                while item := await self._stream.next(deadline):
                    if isinstance(item, GapError):  # the result says `truncated`
                        continue
                    self._stream.reader.keep(item)
                    on_text = on_stdout if item.stream == "stdout" else on_stderr
                    if item.output is None and on_text and item.text:
                        await settled(on_text(item.text))
                    elif item.output is not None and on_output:
                        await settled(on_output(item.output))

    async def _abandon(self) -> None:
        """Kill it on the way out. No error may hide the one that is being raised."""
        if self._stream.reader.ending is None:
            with suppress(ForkdError):
                await self._client.send(replace(self._calls.kill(), long=False))


class AsyncProcess(AsyncHandle):
    """A command. It belongs to the guest, and runs on without this object or its connection."""

    def __init__(self, client: AsyncClient, sandbox_id: str, process: ProcessInfo) -> None:
        super().__init__(client, sandbox_id, process)
        self.pid = process.pid
        self._input_offset = process.input_offset
        self._sent_bytes = 0
        self._sending = Lock()

    async def wait(
        self,
        timeout: float | None = None,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> CommandResult:
        """Wait for its end. The result holds the output that no iteration has taken.

        After `timeout` seconds it raises WaitTimeoutError, and the command runs on.
        """
        await self._wait(timeout, on_stdout, on_stderr)
        return self._stream.reader.command_result()

    async def send(self, data: str | bytes) -> None:
        """Append to its standard input, and return once it has taken it."""
        content = as_bytes(data)
        self._sent_bytes += len(content)
        may_block = self._sent_bytes > _HARMLESS_INPUT_BYTES
        async with background(self._stream.read_ahead) if may_block else nullcontext():
            await self._send(content)

    async def close_stdin(self) -> None:
        """End its standard input. On a terminal this types Ctrl-D."""
        async with self._sending:
            await self._input(b"", close=True)

    async def signal(self, which: str | int) -> None:
        """Send a signal, such as "INT" or `signal.SIGTERM`, to its process group."""
        await self._client.send(self._calls.signal(which))

    async def resize(self, cols: int, rows: int) -> None:
        """Change the size of its terminal."""
        await self._client.send(self._calls.resize(cols, rows))

    async def _run(
        self, stdin: bytes, on_stdout: OnText | None, on_stderr: OnText | None
    ) -> CommandResult:
        failures: list[ForkdError] = []

        async def feed() -> None:
            try:
                await self._send(stdin)
                await self.close_stdin()
            except StdinClosedError:  # a command need not read its input
                pass
            except ForkdError as error:
                failures.append(error)
                await self._abandon()

        async with self, background(feed) if stdin else nullcontext():
            result = await self.wait(on_stdout=on_stdout, on_stderr=on_stderr)
        if failures:
            raise failures[0]
        return result

    async def _send(self, content: bytes) -> None:
        async with self._sending:
            for start in range(0, len(content), _INPUT_BYTES):
                await self._input(content[start : start + _INPUT_BYTES], close=False)

    async def _input(self, data: bytes, close: bool) -> None:
        # Only a repeat names its offset, since another client may write to the same process.
        retries, offset = AsyncRetries(self._client.patience), None
        while True:
            try:
                taken, is_closed = await self._client.send(self._calls.input(data, close, offset))
                break
            except ForkdError as error:
                await retries.pause_after(error)
                offset = self._input_offset
        wanted, self._input_offset = self._input_offset + len(data), taken
        if is_closed and taken < wanted:
            raise StdinClosedError(f"the process {self.id} takes no more input")


class AsyncEvaluation(AsyncHandle):
    """Code in the warm interpreter. What it displays comes as chunks of the stream "display"."""

    async def wait(
        self,
        timeout: float | None = None,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        on_output: OnOutput | None = None,
    ) -> EvalResult:
        """Wait for its end. The result holds the output that no iteration has taken.

        After `timeout` seconds it raises WaitTimeoutError, and the code runs on.
        """
        await self._wait(timeout, on_stdout, on_stderr, on_output)
        return self._stream.reader.eval_result()
