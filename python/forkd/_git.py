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
# It takes the commit, the kind of its hash, and the copy's path or "". It prints that path.
CHECK_OUT = r"""set -e
commit=$1 hash=$2 target=$3 pack=/tmp/forkd-repo.pack scratch=/tmp/forkd-repo.git
git init -q --bare --object-format="$hash" $scratch
git --git-dir=$scratch index-pack --stdin <$pack >/dev/null
git --git-dir=$scratch read-tree "$commit"

# Any two projects share a README and dot files, so those are not counted.
count() {
  git --git-dir=$scratch --work-tree=. ls-files "$@" -- ':!.*' ':!README*' ':!LICEN[CS]E*' | wc -l
}
holds_project() {
  all=$(count); shared=$((all - $(count --deleted)))
  [ $shared -gt 0 ] || return
  [ $((2 * shared)) -ge "$all" ] || [ "$(count --others --exclude-standard)" -le $shared ]
}
# What the image has installed from its own copy must find the attempt's files there.
if [ -z "$target" ]; then
  target=$(git -c safe.directory='*' rev-parse --show-toplevel 2>/dev/null || pwd)
  [ "$target" != / ] && (cd "$target" && holds_project) || target=repo
fi
case $target in /*) ;; *) target=./$target ;; esac
mkdir -p "$target"; cd -P "$target"

[ -O . ] || git config --global --add safe.directory "$PWD"
[ -e .git ] || git init -q -b main --object-format="$hash"
git config user.name forkd; git config user.email forkd@localhost
git index-pack --stdin <$pack >/dev/null; rm -rf $pack $scratch
git rev-list "$commit" >/dev/null 2>&1 || echo "$commit" >>"$(git rev-parse --git-path shallow)"
git reset -q --hard "$commit"

# The image's other files, such as what it has compiled, stay and are no attempt's work.
exclude=$(git rev-parse --git-path info/exclude); mkdir -p "${exclude%/*}"
others=$(git ls-files -z --others --exclude-standard --directory --no-empty-directory |
  tr '\n\0' '?\n' | sed 's/[][*\\ ]/\\&/g; s|^|/|')
printf '\n%s\n' "$others" >>"$exclude"
pwd
"""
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
        self._directory = os.fspath(path)
        self._directory = self._git("rev-parse", "--show-toplevel")
        try:
            self.base = self._git("rev-parse", "--verify", "HEAD")
        except UsageError:
            raise UsageError(f"the repository {self._directory} has no commit yet") from None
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
                ["git", "-C", self._directory, *args],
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
            raise fault(f"git {args[0]} in {self._directory}: {said}")
        return os.fsdecode(done.stdout or b"").rstrip("\r\n")
