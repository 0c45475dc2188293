"""A sandbox's `commands`."""

import builtins
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from forkd import _process_calls
from forkd._async.client import OnText
from forkd._async.handle import Owner
from forkd._async.interrupts import AsyncOnInterrupt
from forkd._async.process import AsyncProcess
from forkd._asyncio.starting import opening
from forkd._calls import Command, StrPath, segment
from forkd._errors import CommandError, StdinClosedError
from forkd._local_files import as_bytes
from forkd._process_calls import process_info
from forkd._records import ProcessInfo
from forkd._results import CommandResult
from forkd._wire import Call

# More is streamed, and so is not bound by the size of a request.
_MAX_STDIN_IN_A_REQUEST = 1 << 20


class AsyncCommands:
    """Runs programs in one sandbox.

    A string runs in bash where the image has it, and otherwise in sh; a list is argv.
    `service` names the Compose service in whose container it runs.
    """

    def __init__(self, sandbox: Owner) -> None:
        self._sandbox = sandbox

    async def run(
        self,
        cmd: Command,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        service: str | None = None,
        stdin: str | bytes | None = None,
        check: bool = False,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> CommandResult:
        """Run a command to its end. With `check`, a nonzero exit or a timeout raises CommandError.

        `timeout` is in seconds: by default the sandbox's, and 0 for no limit. The callbacks get
        the text as it is written.
        """
        data = b"" if stdin is None else as_bytes(stdin)
        fields = {"env": env, "cwd": cwd, "user": user, "service": service}
        return await self._run(cmd, timeout, data, check, on_stdout, on_stderr, fields)

    async def _run(
        self,
        cmd: Command,
        timeout: float | None,
        stdin: bytes,
        check: bool,
        on_stdout: OnText | None,
        on_stderr: OnText | None,
        fields: Mapping[str, Any],
    ) -> CommandResult:
        sandbox = self._sandbox
        limit = sandbox.timeout if timeout is None else timeout
        is_followed = any(each is not None for each in (on_stdout, on_stderr, sandbox._transcript))
        if not is_followed and len(stdin) <= _MAX_STDIN_IN_A_REQUEST:
            call = _process_calls.run_command(sandbox.id, cmd, limit, stdin, **fields)
            result = await sandbox._client.send(call)
        else:
            args = _process_calls.args_of(cmd)
            process = await AsyncProcess._start(
                sandbox, args=args, timeout_secs=limit, **fields, stdin=bool(stdin)
            )
            result = await process._run(stdin, on_stdout, on_stderr)
        if check and result.exit_code:
            raise CommandError(result)
        return result

    @opening
    async def start(
        self,
        cmd: Command,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        service: str | None = None,
        stdin: bool | str | bytes = True,
        pty: bool | tuple[int, int] = False,
    ) -> AsyncProcess:
        """Start a command, by default with no time limit and with its input open.

        `stdin=False` is empty input; text or bytes are sent and the input is closed.
        `pty` gives it a terminal, of 80 by 24 or of (cols, rows).
        """
        data = None if stdin is None or isinstance(stdin, bool) else as_bytes(stdin)
        process = await AsyncProcess._start(
            self._sandbox,
            args=_process_calls.args_of(cmd),
            timeout_secs=timeout,
            env=env,
            cwd=cwd,
            user=user,
            service=service,
            stdin=bool(stdin),
            pty=_process_calls.terminal(pty),
        )
        if data:
            async with AsyncOnInterrupt(process._abandon):
                with suppress(StdinClosedError):
                    await process.send(data)
                    await process.close_stdin()
        return process

    @opening
    async def attach(self, id: str, *, from_now: bool = False) -> AsyncProcess:
        """Find a process of this sandbox, or of the one that it was forked from.

        Its output is read from the start, or with `from_now` from what it writes next.
        """
        call = Call[Any]("GET", f"{self._sandbox._path}/processes/{segment(id)}", long=True)
        info = await self._sandbox._client.send(call.then(process_info))
        process = AsyncProcess(self._sandbox, info)
        if from_now:
            process._stream.reader.offset = info.output_offset
        return process

    async def list(self) -> builtins.list[ProcessInfo]:
        """The processes that were started and run, and the last that ended; the oldest first."""
        call = Call[Any]("GET", self._sandbox._path + "/processes", long=True)
        return await self._sandbox._client.send(
            call.then(lambda found: [*map(process_info, found)])
        )
