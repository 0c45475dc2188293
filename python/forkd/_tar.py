"""Local files as the chunks of a tar.

Names are sorted and owners left out, so that without times the same files give the same bytes.
"""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from forkd._errors import LocalFileError
from forkd._local_files import CHUNK_BYTES, is_real_directory, listing, naming

_END = bytes(2 * tarfile.BLOCKSIZE)


def of_directory(directory: Path, *, times: bool) -> Iterator[bytes]:
    """What is in the directory. Links stay links; sockets, pipes and devices are left out."""
    return _joined(_entry(path, name, times) for path, name in _walk(directory, ""))


def of_names(directory: Path, names: Iterable[str], *, times: bool = False) -> Iterator[bytes]:
    """Only these paths in the directory."""
    ordered = sorted(names, key=lambda name: name.split("/"))
    return _joined(_entry(directory / name, name, times) for name in ordered)


def of_file(file: Path, name: str) -> Iterator[bytes]:
    return _joined([_entry(file.resolve(), name, times=False)])


def _walk(directory: Path, prefix: str) -> Iterator[tuple[Path, str]]:
    for name in listing(directory):
        path = directory / name
        yield path, prefix + name
        if is_real_directory(path):
            yield from _walk(path, f"{prefix}{name}/")


def _entry(path: Path, name: str, times: bool) -> Iterator[bytes]:
    with naming(path):
        status = path.lstat()
        header = tarfile.TarInfo(name)
        header.mode = mode_of(status)
        header.mtime = int(status.st_mtime) if times else 0
        if stat.S_ISDIR(status.st_mode):
            header.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            header.type, header.linkname = tarfile.SYMTYPE, os.readlink(path).replace(os.sep, "/")
        elif stat.S_ISREG(status.st_mode):
            header.size = status.st_size
        else:
            return
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if header.size:
            yield from _content(path, header.size)


def mode_of(status: os.stat_result) -> int:
    """Windows reports every file as writable by all."""
    return status.st_mode & (0o755 if os.name == "nt" else 0o777)


def _content(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        left = size
        while left:
            chunk = file.read(min(left, CHUNK_BYTES))
            if not chunk:
                raise LocalFileError(f"{os.fspath(path)!r} shrank while it was read")
            left -= len(chunk)
            yield chunk
    yield bytes(-size % tarfile.BLOCKSIZE)


def _joined(entries: Iterable[Iterator[bytes]]) -> Iterator[bytes]:
    """Many small files go in one write."""
    pending = bytearray()
    for entry in entries:
        for piece in entry:
            pending += piece
            if len(pending) >= CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending) + _END
