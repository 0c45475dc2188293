"""Files on this machine that a call streams from or to."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forkd._calls import StrPath
from forkd._errors import ForkdError, LocalFileError, UsageError

_CHUNK_BYTES = 1 << 20


@contextmanager
def reading(path: StrPath) -> Iterator[Iterator[bytes]]:
    """Yield the file's chunks."""
    with _naming(path), open(path, "rb") as file:
        yield iter(lambda: file.read(_CHUNK_BYTES), b"")


@contextmanager
def replacing(path: StrPath) -> Iterator[Callable[[bytes], object]]:
    """Yield a function that writes. The file appears only if the block ends well."""
    with _naming(path):
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise UsageError(f"{os.fspath(path)!r} is not a regular file")
        descriptor, partial = tempfile.mkstemp(prefix=".partial-", dir=target.parent)
        try:
            with open(descriptor, "wb") as file:
                yield file.write
                file.flush()
                os.fsync(descriptor)
            os.replace(partial, target)
        except BaseException:
            with suppress(OSError):
                os.remove(partial)
            raise


@contextmanager
def _naming(path: StrPath) -> Iterator[None]:
    try:
        yield
    except ForkdError:  # a broken connection is an OSError too
        raise
    except OSError as error:
        raise LocalFileError(error.errno, error.strerror, os.fspath(path)) from error
