"""Which local files a build copies.

The daemon matches the patterns, with the command line's code. It gets only names, and never the
content of what is left out.
"""

import os
from base64 import b64encode
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path, PurePosixPath

from forkd._daemon import Daemon
from forkd._errors import InvalidRequestError, UsageError
from forkd._local_files import is_real_directory, listing, naming
from forkd._sync.client import Client
from forkd._wire import Call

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
    # Whether an ignored directory may hold what is not ignored.
    has_exceptions: bool = False

    def ignored(self, names: list[str]) -> set[str]:
        """`names` start at what is copied."""
        found: set[str] = set()
        for first in range(0, len(names), _PATHS_IN_A_CALL):
            batch = names[first : first + _PATHS_IN_A_CALL]
            paths = [
                os.fsencode(str(self.source / each)).decode(errors="replace") for each in batch
            ]
            body = {"file": b64encode(self.content).decode(), "paths": paths}
            call = Call("POST", "/v1/uploads/ignored", body).then(
                itemgetter("ignored", "exceptions")
            )
            try:
                verdicts, self.has_exceptions = self.client.send(call)
            except InvalidRequestError as error:
                raise UsageError(f"{self.path}: {error.body['error']}") from None
            found.update(name for name, ignored in zip(batch, verdicts, strict=True) if ignored)
        return found


def names_in(daemon: Daemon, directory: Path) -> list[str]:
    """The paths in a directory, without what its ignore file or the working directory's names."""
    files = _found_in(daemon, directory, PurePosixPath()) + found_in_cwd(daemon, directory)
    return _kept(directory, files)


def names_in_context(daemon: Daemon, directory: Path, ignore_files: list[Path]) -> list[str]:
    """The paths in a directory, without what the first of the files that exists names."""
    return _kept(directory, _first_of(daemon, ignore_files, PurePosixPath()))


def _kept(directory: Path, files: list[_IgnoreFile]) -> list[str]:
    kept: list[str] = []
    level = [""]
    while names := [parent + name for parent in level for name in listing(directory / parent)]:
        left_out: set[str] = set()
        unvisited: set[str] = set()
        for file in files:
            left_out |= (ignored := file.ignored(names))
            if not file.has_exceptions:
                unvisited |= ignored
        kept += [name for name in names if name not in left_out]
        level = [
            f"{name}/"
            for name in names
            if name not in unvisited and is_real_directory(directory / name)
        ]
    return kept


def found_in_cwd(daemon: Daemon, source: Path) -> list[_IgnoreFile]:
    """The working directory's file counts for a relative path below it, and may refuse it."""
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
    return _first_of(daemon, [directory / name for name in _NAMES], source)


def _first_of(daemon: Daemon, paths: list[Path], source: PurePosixPath) -> list[_IgnoreFile]:
    for path in paths:
        with naming(path):
            if path.exists():
                with path.open("rb") as file:
                    content = file.read(_MAX_FILE_BYTES + 1)  # enough for the daemon to refuse it
                return [_IgnoreFile(Client(daemon), path, content, source)]
    return []
