"""Files on this machine that a call streams from or to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from forkd._calls import StrPath
from forkd._errors import ForkdError, UsageError, local_failure

CHUNK_BYTES = 1 << 20


@contextmanager
def reading(path: StrPath) -> Iterator[Iterator[bytes]]:
    """Yield the file's chunks."""
    with naming(path), open(path, "rb") as file:
        yield chunks_of(file)


def chunks_of(file: IO[bytes] | IO[str]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield as_bytes(chunk)


def as_bytes(data: str | bytes | bytearray | memoryview) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        raise UsageError(f"{data!r:.60} is neither text nor bytes")
    try:
        return data.encode()
    except UnicodeError as error:
        raise UsageError(f"the text cannot be sent as UTF-8: {error}") from None


@contextmanager
def replacing(path: StrPath, mode: int) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path`, or of what it links to, if all goes well."""
    with naming(path):
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise UsageError(f"{os.fspath(path)!r} is not a regular file")
        with partial_file(target, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def partial_file(target: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new file, and rename it to `target` if all goes well. No link is written through."""
    partial = partial_name(target)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(partial, target)
    except BaseException:
        with suppress(OSError):
            os.remove(partial)
        raise


def partial_name(target: Path) -> Path:
    return target.with_name(f".partial-{os.urandom(8).hex()}")


def listing(directory: Path) -> list[str]:
    with naming(directory):
        return sorted(os.listdir(directory))


def is_real_directory(path: Path) -> bool:
    return not os.path.islink(path) and os.path.isdir(path)


@contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Turn the system's errors into ours, with the name that the caller knows."""
    try:
        yield
    except ForkdError:  # a broken connection is an OSError too
        raise
    except OSError as error:
        raise local_failure(error, os.fspath(path)) from error
