"""A command, or a piece of code, that runs in a guest."""

from base64 import b64encode
from contextlib import nullcontext
from signal import Signals

from forkd._async.client import AsyncRetries, OnText
from forkd._async.handle import AsyncHandle, OnOutput, Owner
from forkd._asyncio.concurrency import Lock, background
from forkd._calls import given
from forkd._errors import ForkdError, StdinClosedError
from forkd._local_files import as_bytes
from forkd._records import ProcessInfo
from forkd._results import CommandResult, EvalResult

_INPUT_BYTES = 512 << 10
# A process waits when it is 2 MiB ahead of its reader, and `cat` then takes no more input.
_HARMLESS_INPUT_BYTES = 256 << 10


class AsyncProcess(AsyncHandle):
    """A command. It belongs to the guest, and runs on without this object or its connection."""

    def __init__(self, sandbox: Owner, process: ProcessInfo) -> None:
        super().__init__(sandbox, process)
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
        # By name where possible, since macOS numbers some differently.
        which = which.name if isinstance(which, Signals) else which
        which = which.upper().removeprefix("SIG") if isinstance(which, str) else which
        await self._client.send(self._call("POST", "/signal", {"signal": which}))

    async def resize(self, cols: int, rows: int) -> None:
        """Change the size of its terminal."""
        await self._client.send(self._call("POST", "/resize", {"cols": cols, "rows": rows}))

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
            body = given({"data": b64encode(data).decode(), "close": close, "offset": offset})
            call = self._call("POST", "/input", body).then(lambda r: (r["offset"], r.get("closed")))
            try:
                taken, is_closed = await self._client.send(call)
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
