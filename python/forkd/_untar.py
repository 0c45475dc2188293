"""Unpacks a tar that a guest made, and so trusts nothing in it.

tarfile only parses here: its own extraction has no filter before Python 3.10.12, and follows
links. Every directory on a path is checked to be a real one, and every file arrives by a rename.
"""

import os
import re
import shutil
import stat
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from forkd._errors import ArchiveError, ForkdError
from forkd._local_files import CHUNK_BYTES, naming, partial_file, partial_name

_WINDOWS = os.name == "nt"
_MAX_HEADER_BYTES = 1 << 20
_MAX_REPORTED = 5
_READ_BYTES = 64 << 10
# Separators, drives and streams; what Windows strips from a name's end; its devices.
_NOT_ON_WINDOWS = re.compile(
    r'[\\:<>"|?*\x00-\x1f]|[. ]$|^(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\.|$)',
    re.IGNORECASE,
)


@dataclass
class LeftOut:
    """The entries that cannot safely exist here: how many, and the first few."""

    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, name: str, reason: str) -> None:
        self.count += 1
        if len(self.examples) < _MAX_REPORTED:
            self.examples.append(f"{name!r:.200} ({reason})")


def unpack(chunks: Iterator[bytes], root: Path) -> LeftOut:
    """Write the entries under `root`, which exists."""
    source, left_out = _Source(chunks), LeftOut()
    try:
        with tarfile.open(
            fileobj=cast("IO[bytes]", source), mode="r|", bufsize=_READ_BYTES, encoding="utf-8"
        ) as archive:
            while member := archive.next():
                source.limit = archive.offset + _MAX_HEADER_BYTES
                with naming(root / member.name):
                    if reason := _write(archive, member, root):
                        left_out.add(member.name, reason)
                # It would keep them all.
                archive.members.clear()  # type: ignore[attr-defined]
                archive.pax_headers = {}
            source.expect_end(archive.offset)
    except ForkdError:
        raise
    except (tarfile.TarError, ArithmeticError, LookupError, RecursionError, ValueError) as error:
        raise ArchiveError(f"the directory arrived damaged: {error}") from error
    return left_out


def is_plain_name(name: str) -> bool:
    """Whether this system takes it as one ordinary name in a directory."""
    is_special = name in ("", ".", "..") or "/" in name or "\0" in name
    return not (is_special or (_WINDOWS and _NOT_ON_WINDOWS.search(name)))


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> str | None:
    """Return why it was left out, if it was."""
    parts = _parts(member.name)
    if not all(map(is_plain_name, parts)):
        return "not a file name on this system"
    if member.isdir():
        _directory(root, parts)
        return None
    if not parts:
        raise ArchiveError("the directory arrived with a file in the place of itself")
    path = _directory(root, parts[:-1]) / parts[-1]
    if member.issym():
        return _link(path, member.linkname, depth=len(parts) - 1)
    if member.islnk():
        original = _parts(member.linkname)
        if not (original and all(map(is_plain_name, original))):
            return "a hard link to what was left out"
        source = _directory(root, original[:-1]) / original[-1]
        if source.is_symlink() or not source.is_file():
            return "a hard link to what is not a file"
        with source.open("rb") as content:
            _file(path, member, content)
    elif member.isreg() and not member.issparse() and (stream := archive.extractfile(member)):
        _file(path, member, stream)
    else:
        return "not a file, directory or link"
    return None


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise ArchiveError(
            f"the directory arrived with the name {name!r:.200}, which leads out of it"
        )
    return parts


def _directory(root: Path, parts: Sequence[str]) -> Path:
    directory = root
    for part in parts:
        directory /= part
        with suppress(FileExistsError):
            directory.mkdir()
        status = directory.lstat()
        is_junction = getattr(status, "st_reparse_tag", 0) == 0xA0000003
        if is_junction or not stat.S_ISDIR(status.st_mode):
            raise ArchiveError(f"{os.fspath(directory)!r} is a link or a file, and not a directory")
    return directory


def _file(path: Path, member: tarfile.TarInfo, content: IO[bytes]) -> None:
    with partial_file(path, member.mode & 0o777 | 0o600) as file:
        shutil.copyfileobj(content, file, CHUNK_BYTES)
    with suppress(OSError, OverflowError, ValueError):  # a time that this system cannot hold
        os.utime(path, (member.mtime, member.mtime))


def _link(path: Path, target: str, depth: int) -> str | None:
    # ".." after a name could climb out through another link, so it may only come first.
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    if target.startswith("/") or ups > depth or not all(map(is_plain_name, parts[ups:])):
        return "a link that may lead out of the directory"
    partial = partial_name(path)
    try:
        os.symlink(os.sep.join(parts) or ".", partial)
        os.replace(partial, path)
    except OSError as error:  # Windows wants a privilege for it
        with suppress(OSError):
            os.remove(partial)
        return f"a link that cannot be made: {error.strerror}"
    return None


class _Source:
    """The chunks as a file. `limit` keeps tarfile from reading a huge header into memory."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.limit = _MAX_HEADER_BYTES
        self._chunks = filter(None, chunks)
        self._pending = memoryview(b"")
        self._position = 0
        self._end_of_data = 0

    def read(self, size: int) -> bytes:
        if not self._pending:
            self._pending = memoryview(next(self._chunks, b""))
        data, self._pending = bytes(self._pending[:size]), self._pending[size:]
        if self._position > self.limit:
            raise ArchiveError("the directory arrived with a header of more than 1 MiB")
        if data.count(0) < len(data):
            self._end_of_data = self._position + len(data.rstrip(b"\0"))
        self._position += len(data)
        return data

    def expect_end(self, offset: int) -> None:
        """tarfile takes a damaged or missing header for the end."""
        while self.read(_READ_BYTES):
            pass
        if self._end_of_data > offset or self._position < offset + tarfile.BLOCKSIZE:
            raise ArchiveError("the directory arrived damaged or cut short")
