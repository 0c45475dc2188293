"""Which local files a build copies.

The daemon matches the patterns, with the command line's code. It gets only names, and never the
content of what is left out.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from forkd import _calls
from forkd._daemon import Daemon
from forkd._errors import InvalidRequestError, UsageError
from forkd._local_files import naming
from forkd._sync.client import Client

_NAMES = (".forkdignore", ".dockerignore")
_PATHS_IN_A_CALL = 1000
_MAX_FILE_BYTES = 1 << 20


@dataclass
class _IgnoreFile:
    client: Client
    path: Path
    content: bytes
    # The path of what is copied, from this file's directory.
    source: PurePosixPath
    has_exceptions: bool = False

    def ignored(self, names: list[str]) -> set[str]:
        """`names` start at what is copied."""
        found: set[str] = set()
        for first in range(0, len(names), _PATHS_IN_A_CALL):
            batch = names[first : first + _PATHS_IN_A_CALL]
            call = _calls.match_ignored(self.content, (str(self.source / each) for each in batch))
            try:
                verdicts, self.has_exceptions = self.client.send(call)
            except InvalidRequestError as error:
                raise UsageError(f"{self.path}: {error.body['error']}") from None
            found.update(name for name, ignored in zip(batch, verdicts, strict=True) if ignored)
        return found


def check_file(daemon: Daemon, file: Path) -> None:
    """Refuse a file that is ignored."""
    _found_in_cwd(daemon, file)


def names_in(daemon: Daemon, directory: Path) -> list[str]:
    """The paths in a directory, without what its ignore file or the working directory's names."""
    files = _found_in(daemon, directory, PurePosixPath()) + _found_in_cwd(daemon, directory)
    kept: list[str] = []
    level = [""]
    while names := [parent + name for parent in level for name in _listing(directory / parent)]:
        left_out: set[str] = set()
        unvisited: set[str] = set()
        for file in files:
            left_out |= (ignored := file.ignored(names))
            if not file.has_exceptions:
                unvisited |= ignored
        kept += [name for name in names if name not in left_out]
        level = [
            f"{name}/" for name in names if name not in unvisited and _is_dir(directory / name)
        ]
    return kept


def _found_in_cwd(daemon: Daemon, source: Path) -> list[_IgnoreFile]:
    """It counts for a relative path below it, as a template's does for the template's copies."""
    inside = PurePosixPath(Path(os.path.normpath(source)).as_posix())
    if source.anchor or inside.parts[:1] in ((), ("..",)):
        return []
    files = _found_in(daemon, Path(), inside)
    for file in files:
        if file.ignored(["."]) and not (source.is_dir() and file.has_exceptions):
            remedy = "give its absolute path to copy it all the same"
            raise UsageError(f"cannot copy {str(source)!r}, which {file.path} ignores: {remedy}")
    return files


def _found_in(daemon: Daemon, directory: Path, source: PurePosixPath) -> list[_IgnoreFile]:
    for path in (directory / name for name in _NAMES):
        with naming(path):
            if path.exists():
                with path.open("rb") as file:
                    content = file.read(_MAX_FILE_BYTES + 1)  # enough for the daemon to refuse it
                return [_IgnoreFile(Client(daemon), path, content, source)]
    return []


def _listing(directory: Path) -> list[str]:
    with naming(directory):
        return os.listdir(directory)


def _is_dir(path: Path) -> bool:
    return not os.path.islink(path) and os.path.isdir(path)
