"""Several sandboxes, worked on all at once."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar, overload

from forkd._async.many import DEFAULT_CONCURRENCY, outcomes
from forkd._async.process import AsyncEvaluation, AsyncProcess
from forkd._async.process_group import AsyncProcessGroup, AsyncTagger, OnChildOutput, OnChildText
from forkd._asyncio.concurrency import shielded
from forkd._asyncio.starting import opening
from forkd._calls import Command, StrPath
from forkd._results import CommandResult, EvalResult

if TYPE_CHECKING:
    from forkd._async.sandbox import AsyncSandbox

Value = TypeVar("Value")


class AsyncSandboxGroup(Sequence["AsyncSandbox"]):
    """A sequence of sandboxes. Leaving its `with` block kills them all.

    Results keep the sandboxes' order, with the exception in the place of one that failed.
    Callbacks get the sandbox as their first argument, and are called one at a time.
    """

    def __init__(self, sandboxes: Iterable[AsyncSandbox]) -> None:
        self._sandboxes = tuple(sandboxes)

    async def map(
        self,
        function: Callable[[AsyncSandbox], Awaitable[Value]],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
    ) -> list[Value | Exception]:
        """Call `function` with each sandbox, at most `concurrency` at a time."""
        return await outcomes(function, self._sandboxes, concurrency)

    async def run(
        self,
        cmd: Command,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
        check: bool = False,
        on_stdout: OnChildText | None = None,
        on_stderr: OnChildText | None = None,
    ) -> list[CommandResult | Exception]:
        """`commands.run` in each sandbox."""
        tagged = AsyncTagger()

        async def run(each: AsyncSandbox) -> CommandResult:
            return await each.commands.run(
                cmd,
                timeout,
                env=env,
                cwd=cwd,
                user=user,
                stdin=stdin,
                check=check,
                on_stdout=tagged(on_stdout, each),
                on_stderr=tagged(on_stderr, each),
            )

        return await outcomes(run, self._sandboxes)

    async def eval(self, code: str, timeout: float | None = None) -> list[str | Exception | None]:
        """`eval` in each sandbox."""
        return await outcomes(lambda each: each.eval(code, timeout), self._sandboxes)

    async def run_code(
        self,
        code: str,
        timeout: float | None = None,
        *,
        on_stdout: OnChildText | None = None,
        on_stderr: OnChildText | None = None,
        on_output: OnChildOutput | None = None,
    ) -> list[EvalResult | Exception]:
        """`run_code` in each sandbox."""
        tagged = AsyncTagger()

        async def run(each: AsyncSandbox) -> EvalResult:
            return await each.run_code(
                code,
                timeout,
                on_stdout=tagged(on_stdout, each),
                on_stderr=tagged(on_stderr, each),
                on_output=tagged(on_output, each),
            )

        return await outcomes(run, self._sandboxes)

    @opening
    async def start(
        self,
        cmd: Command,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        stdin: bool | str | bytes = True,
        pty: bool | tuple[int, int] = False,
    ) -> AsyncProcessGroup[AsyncProcess, CommandResult]:
        """`commands.start` in each sandbox."""

        async def start(each: AsyncSandbox) -> AsyncProcess:
            return await each.commands.start(
                cmd, timeout, env=env, cwd=cwd, user=user, stdin=stdin, pty=pty
            )

        return await AsyncProcessGroup._start(self._sandboxes, start, AsyncProcess.wait)

    @opening
    async def start_code(
        self, code: str, timeout: float | None = None
    ) -> AsyncProcessGroup[AsyncEvaluation, EvalResult]:
        """`start_code` in each sandbox."""

        async def start(each: AsyncSandbox) -> AsyncEvaluation:
            return await each.start_code(code, timeout)

        return await AsyncProcessGroup._start(self._sandboxes, start, AsyncEvaluation.wait)

    async def kill(self) -> None:
        """Kill every sandbox, and only then raise the first failure, if there was one."""
        for outcome in await self.map(lambda each: each.kill()):
            if outcome is not None:
                raise outcome

    async def __aenter__(self) -> AsyncSandboxGroup:
        return self

    async def __aexit__(self, *_: object) -> None:
        await shielded(AsyncSandboxGroup(each for each in self if not each._is_inherited).kill)

    def __len__(self) -> int:
        return len(self._sandboxes)

    @overload
    def __getitem__(self, index: int) -> AsyncSandbox: ...

    @overload
    def __getitem__(self, index: slice) -> AsyncSandboxGroup: ...

    def __getitem__(self, index: int | slice) -> AsyncSandbox | AsyncSandboxGroup:
        if isinstance(index, slice):
            return AsyncSandboxGroup(self._sandboxes[index])
        return self._sandboxes[index]

    def __repr__(self) -> str:
        return f"AsyncSandboxGroup({list(self._sandboxes)})"
