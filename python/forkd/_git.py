"""A git repository on this machine. Its working tree, index and HEAD are never written."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from pathlib import Path

from forkd._calls import StrPath
from forkd._errors import ArchiveError, ForkdError, SetupError, UsageError

# The same scripts are in the command line's package gitrepo.
PACK_PATH = "/tmp/forkd-repo.pack"
# $1 is the commit, and $2 the kind of its hash.
CHECK_OUT = f"""set -e; mkdir repo; cd repo
git init -q -b main --object-format="$2"; echo "$1" >.git/shallow
git config user.name forkd; git config user.email forkd@localhost
git index-pack --stdin <{PACK_PATH} >/dev/null; rm {PACK_PATH}
git reset -q --hard "$1"; pwd"""
# $2 is the message.
PACK_UP = f"""set -e; git add -A; git diff --cached --quiet || git commit -q --no-verify -m "$2"
printf 'HEAD\\n^%s\\n' "$1" | git pack-objects -q --revs --stdout >{PACK_PATH}
git rev-parse HEAD"""
MAX_PACK_BYTES = 1 << 30

_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "forkd"), ("EMAIL", "forkd@localhost"))
}


class Repo:
    """`base` is HEAD, or a commit on it of the changes that are not committed."""

    def __init__(self, path: StrPath) -> None:
        self._folder = os.fspath(path)
        self._folder = self._git("rev-parse", "--show-toplevel")
        try:
            self.base = self._git("rev-parse", "--verify", "HEAD")
        except UsageError:
            raise UsageError(f"the repository {self._folder} has no commit yet") from None
        self.hash_kind = self._git("rev-parse", "--show-object-format")
        with tempfile.TemporaryDirectory(prefix="forkd-index-") as scratch:
            env = {"GIT_INDEX_FILE": str(Path(scratch, "index")), **_IDENTITY}
            self._git("read-tree", self.base, env=env)
            committed = self._git("write-tree", env=env)
            self._git("add", "-A", env=env)
            if (present := self._git("write-tree", env=env)) != committed:
                options = ("--no-gpg-sign", "-p", self.base, "-m")
                message = "Changes that were not committed"
                self.base = self._git("commit-tree", *options, message, present, env=env)

    def write_pack(self, to: Path) -> None:
        """The base's files, without their history."""
        objects = self._git("rev-list", "--objects", "--no-walk", "--no-object-names", self.base)
        listing = to.with_suffix(".objects")
        listing.write_bytes(objects.encode() + b"\n")
        with listing.open("rb") as names, to.open("wb") as pack:
            self._git("pack-objects", "-q", "--stdout", stdin=names.fileno(), stdout=pack.fileno())

    def add_branch(self, name: str, head: str, pack: Path) -> None:
        """Both `head` and `pack` come from a guest."""
        if not re.fullmatch("[0-9a-f]{40,64}", head):
            raise ArchiveError("git in the sandbox named no commit")
        with pack.open("rb") as file:
            self._git("index-pack", "--stdin", "--strict", stdin=file.fileno(), fault=ArchiveError)
        self._git("branch", "--no-track", name, head, fault=ArchiveError)

    def _git(
        self,
        *args: str,
        env: dict[str, str] | None = None,
        stdin: int = subprocess.DEVNULL,
        stdout: int = subprocess.PIPE,
        fault: type[ForkdError] = UsageError,
    ) -> str:
        try:
            done = subprocess.run(
                ["git", "-C", self._folder, *args],
                env={**os.environ, **(env or {})},
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                check=False,
            )
        except FileNotFoundError:
            raise SetupError("git is not on PATH") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()
            raise fault(f"git {args[0]} in {self._folder}: {said}")
        return os.fsdecode(done.stdout or b"").rstrip("\r\n")
