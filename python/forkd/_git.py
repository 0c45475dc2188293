"""A git repository on this machine, through the script that the command line uses too."""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import closing
from importlib import resources
from typing import IO

from forkd._calls import StrPath
from forkd._daemon import Daemon
from forkd._errors import ArchiveError, ForkdError, SetupError, UsageError
from forkd._sync.client import Client
from forkd._wire import Call


def script(name: str) -> str:
    return resources.files("forkd").joinpath(name).read_text("utf-8")


class Repo:
    """`base` is HEAD, or a commit on it of the changes that are not committed."""

    def __init__(self, path: StrPath) -> None:
        self._directory = os.fspath(path)
        self._directory = self._git("rev-parse", "--show-toplevel")
        self.base = self._git("forkd-host", "base")

    def write_pack(self, to: IO[bytes]) -> None:
        self._git("forkd-host", "pack", self.base, stdout=to.fileno())

    def add_branch(self, name: str, head: str, daemon: Daemon, read: Call[None]) -> None:
        """`read` fetches the pack that has the commit `head`."""
        with closing(Client(daemon).stream(read)) as pack:
            self._git("forkd-host", "add_branch", name, head, stdin=pack, fault=ArchiveError)

    def _git(
        self,
        *args: str,
        stdin: Iterable[bytes] = (),
        stdout: int = subprocess.PIPE,
        fault: type[ForkdError] = UsageError,
    ) -> str:
        alias = "alias.forkd-host=!" + script("git_host.sh")
        command = ["git", "-C", self._directory, "-c", alias, *args]
        # A file, since git's warnings could fill a pipe while it is still being sent the pack.
        with tempfile.TemporaryFile() as stderr:
            try:
                git = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr)
            except FileNotFoundError:
                raise SetupError("git is not on PATH") from None
            try:
                assert git.stdin is not None
                for chunk in stdin:
                    try:
                        git.stdin.write(chunk)
                    except OSError:  # git has refused the pack, and says why
                        break
            finally:
                output, _ = git.communicate()
            if git.returncode:
                stderr.seek(0)
                said = stderr.read().decode(errors="replace").strip()
                raise fault(f"git in {self._directory}: {said}")
        return os.fsdecode(output or b"").rstrip("\r\n")
