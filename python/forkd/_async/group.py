"""Several sandboxes, worked on all at once."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TypeVar, overload

from typing_extensions import Self

from forkd._async.lifecycle import Child
from forkd._async.many import DEFAULT_CONCURRENCY, outcomes
from forkd._async.process import AsyncEvaluation, AsyncProcess
from forkd._async.process_group import AsyncProcessGroup
from forkd._asyncio.concurrency import Lock, settled, shielded
from forkd._asyncio.starting import opening
from forkd._calls import Command, StrPath
from forkd._results import CommandResult, EvalResult, Output

Value = TypeVar("Value")
OnChildText = Callable[[Child, str], object]
OnChildOutput = Callable[[Child, Output], object]


class AsyncGroup(Sequence[Child]):
    def __init__(self, sandboxes: Iterable[Child]) -> None:
        self._sandboxes = tuple(sandboxes)

    async def map(
        self,
        function: Callable[[Child], Awaitable[Value]],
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
        service: str | None = None,
        stdin: str | bytes | None = None,
        check: bool = False,
        on_stdout: OnChildText[Child] | None = None,
        on_stderr: OnChildText[Child] | None = None,
    ) -> list[CommandResult | Exception]:
        """`commands.run` in each sandbox."""
        lock = Lock()

        async def run(each: Child) -> CommandResult:
            return await each.commands.run(
                cmd,
                timeout,
                env=env,
                cwd=cwd,
                user=user,
                service=service,
                stdin=stdin,
                check=check,
                on_stdout=_for_child(on_stdout, each, lock),
                on_stderr=_for_child(on_stderr, each, lock),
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
        on_stdout: OnChildText[Child] | None = None,
        on_stderr: OnChildText[Child] | None = None,
        on_output: OnChildOutput[Child] | None = None,
    ) -> list[EvalResult | Exception]:
        """`run_code` in each sandbox."""
        lock = Lock()

        async def run(each: Child) -> EvalResult:
            return await each.run_code(
                code,
                timeout,
                on_stdout=_for_child(on_stdout, each, lock),
                on_stderr=_for_child(on_stderr, each, lock),
                on_output=_for_child(on_output, each, lock),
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
        service: str | None = None,
        stdin: bool | str | bytes = True,
        pty: bool | tuple[int, int] = False,
    ) -> AsyncProcessGroup[Child, AsyncProcess, CommandResult]:
        """`commands.start` in each sandbox."""

        async def start(each: Child) -> AsyncProcess:
            return await each.commands.start(
                cmd, timeout, env=env, cwd=cwd, user=user, service=service, stdin=stdin, pty=pty
            )

        return await AsyncProcessGroup._start(self._sandboxes, start, AsyncProcess.wait)

    @opening
    async def start_code(
        self, code: str, timeout: float | None = None
    ) -> AsyncProcessGroup[Child, AsyncEvaluation, EvalResult]:
        """`start_code` in each sandbox."""

        async def start(each: Child) -> AsyncEvaluation:
            return await each.start_code(code, timeout)

        return await AsyncProcessGroup._start(self._sandboxes, start, AsyncEvaluation.wait)

    async def kill(self) -> None:
        """Kill every sandbox, and only then raise the first failure, if there was one."""
        for outcome in await self.map(lambda each: each.kill()):
            if outcome is not None:
                raise outcome

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await shielded(type(self)(each for each in self if not each._is_inherited).kill)

    def __len__(self) -> int:
        return len(self._sandboxes)

    @overload
    def __getitem__(self, index: int) -> Child: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    def __getitem__(self, index: int | slice) -> Child | Self:
        if isinstance(index, slice):
            return type(self)(self._sandboxes[index])
        return self._sandboxes[index]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._sandboxes)})"


def _for_child(
    callback: Callable[[Child, Value], object] | None, child: Child, lock: Lock
) -> Callable[[Value], object] | None:
    """Make a group's callback into one for a child. Only one child calls it at a time."""
    if callback is None:
        return None

    async def call(value: Value) -> None:
        async with lock:
            await settled(callback(child, value))

    return call
