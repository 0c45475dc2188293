"""Several sandboxes, worked on all at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar, overload

from forkd._calls import Command, StrPath
from forkd._errors import UsageError
from forkd._results import CommandResult

if TYPE_CHECKING:
    from forkd.sandbox import Sandbox

Value = TypeVar("Value")

_DEFAULT_CONCURRENCY = 128


class SandboxGroup(Sequence["Sandbox"]):
    """A sequence of sandboxes. Leaving its `with` block kills them all.

    Results keep the sandboxes' order, with the exception in the place of one that failed.
    """

    def __init__(self, sandboxes: Iterable[Sandbox]) -> None:
        self._sandboxes = tuple(sandboxes)

    def map(
        self, function: Callable[[Sandbox], Value], *, concurrency: int = _DEFAULT_CONCURRENCY
    ) -> list[Value | Exception]:
        """Call `function` with each sandbox, on at most `concurrency` threads."""
        if concurrency < 1:
            raise UsageError(f"concurrency is {concurrency}, and must be at least 1")

        def outcome(sandbox: Sandbox) -> Value | Exception:
            try:
                return function(sandbox)
            except Exception as error:
                return error

        threads = ThreadPoolExecutor(concurrency, thread_name_prefix="forkd")
        try:
            return list(threads.map(outcome, self._sandboxes))
        finally:
            # Ctrl-C must not wait for the calls that are under way.
            threads.shutdown(wait=False, cancel_futures=True)

    def run(
        self,
        cmd: Command,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
    ) -> list[CommandResult | Exception]:
        """`commands.run` in each sandbox."""
        return self.map(
            lambda each: each.commands.run(cmd, timeout, env=env, cwd=cwd, user=user, stdin=stdin)
        )

    def eval(self, code: str, timeout: float | None = None) -> list[str | Exception | None]:
        """`eval` in each sandbox."""
        return self.map(lambda each: each.eval(code, timeout))

    def kill(self) -> None:
        """Kill every sandbox, and only then raise the first failure, if there was one."""
        for outcome in self.map(lambda each: each.kill()):
            if outcome is not None:
                raise outcome

    def __enter__(self) -> SandboxGroup:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def __len__(self) -> int:
        return len(self._sandboxes)

    @overload
    def __getitem__(self, index: int) -> Sandbox: ...

    @overload
    def __getitem__(self, index: slice) -> SandboxGroup: ...

    def __getitem__(self, index: int | slice) -> Sandbox | SandboxGroup:
        if isinstance(index, slice):
            return SandboxGroup(self._sandboxes[index])
        return self._sandboxes[index]

    def __repr__(self) -> str:
        return f"SandboxGroup({list(self._sandboxes)})"
