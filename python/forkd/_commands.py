"""`Sandbox.commands`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from forkd import _calls
from forkd._calls import Command, StrPath
from forkd._results import CommandResult

if TYPE_CHECKING:
    from forkd.sandbox import Sandbox


class Commands:
    """Runs programs in one sandbox."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def run(
        self,
        cmd: Command,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
    ) -> CommandResult:
        """Run a command to its end. Neither a nonzero exit nor a timeout raises.

        A string runs in bash where the image has it, and otherwise in sh; a list is argv.
        `timeout` is in seconds: by default the sandbox's, and 0 for no limit.
        """
        sandbox = self._sandbox
        limit = sandbox.timeout if timeout is None else timeout
        call = _calls.run_command(sandbox.id, cmd, limit, stdin, env=env, cwd=cwd, user=user)
        return sandbox._client.send(call)
