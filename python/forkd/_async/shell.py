"""A shell session in a sandbox."""

from forkd._async.client import OnText
from forkd._async.commands import AsyncCommands
from forkd._errors import UsageError
from forkd._results import CommandResult


class AsyncShell:
    """A shell that keeps its directory, variables and functions, also in every fork."""

    def __init__(
        self, commands: AsyncCommands, name: str, user: str | None, service: str | None
    ) -> None:
        if not (name and isinstance(name, str)):
            raise UsageError(f"{name!r:.60} is not a session's name")
        self.name = name
        self._commands = commands
        self._fields = {"session": name, "user": user, "service": service}

    async def run(
        self,
        cmd: str,
        timeout: float | None = None,
        *,
        check: bool = False,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> CommandResult:
        """Run a command line to its end, with empty input. The arguments are `commands.run`'s.

        A timeout interrupts the command, and the shell lives on.
        """
        if not isinstance(cmd, str):
            raise UsageError(f"{cmd!r:.60} is not a command line: for argv, use commands.run")
        return await self._commands._run(
            [cmd], timeout, b"", check, on_stdout, on_stderr, self._fields
        )

    def __repr__(self) -> str:
        return f"<AsyncShell {self.name}>"
