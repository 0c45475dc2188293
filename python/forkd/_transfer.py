"""Copies between this machine's disk and a daemon.

Disks block, so there is no async form of this: the async client runs it on a thread.
"""

import os
import posixpath
import stat
import tarfile
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from forkd import _calls, _ignore, _local_files, _tar, _untar
from forkd._calls import StrPath
from forkd._daemon import Daemon
from forkd._errors import UsageError
from forkd._file_calls import FileCalls, guest_path
from forkd._records import FileInfo
from forkd._sync.client import Client
from forkd._wire import Call, Json, Reply


def send(daemon: Daemon, call: Call[Reply]) -> Reply:
    return Client(daemon).send(call)


def upload(daemon: Daemon, calls: FileCalls, source: Path, target: StrPath) -> None:
    status = _status_of(source)
    if stat.S_ISDIR(status.st_mode):
        tar = _tar.of_directory(source, times=True)
        send(daemon, replace(calls.at("PUT", "/archive", target), upload=tar))
        return
    with _local_files.reading(source) as chunks:
        send(daemon, calls.write(_named(target, source), chunks, _tar.mode_of(status)))


def download(
    daemon: Daemon, calls: FileCalls, source: StrPath, target: StrPath
) -> tuple[Path, _untar.LeftOut]:
    client, path = Client(daemon), Path(target)
    found = client.send(calls.stat(source, follow=True))
    if found.type == "dir":
        with closing(client.stream(calls.at("GET", "/archive", source))) as chunks:
            first = next(chunks, b"")  # a refusal leaves no directory behind
            with _local_files.naming(path):
                path.mkdir(parents=True, exist_ok=True)
            return path, _untar.unpack(chain([first], chunks), path)
    if os.path.isdir(path) or os.fspath(target).endswith(("/", os.sep)):
        # The name is the caller's: the guest's answer could be anything.
        name = posixpath.basename(guest_path(source))
        if not _untar.is_plain_name(name):
            raise UsageError(f"{name!r:.200} is not a file name on this system: name the target")
        path /= name
        writing = _local_files.partial_file(path, _mode_for(found))
    else:
        writing = _local_files.replacing(path, _mode_for(found))
    with _local_files.naming(path), closing(client.stream(calls.read(source))) as chunks:
        first = next(chunks, b"")
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing as file:
            file.writelines(chain([first], chunks))
    return path, _untar.LeftOut()


def _mode_for(found: FileInfo) -> int:
    return found.mode & 0o777 | 0o600


def upload_copies(daemon: Daemon, copies: Mapping[StrPath, StrPath]) -> list[Json]:
    """Upload the files of a build, and return its `copy`."""
    if not isinstance(copies, Mapping):
        raise UsageError(f"{copies!r:.60} is not a mapping from local paths to the guest's")
    planned = [(Path(source), _status_of(Path(source)), to) for source, to in copies.items()]
    steps = []
    for source, status, to in planned:
        if stat.S_ISDIR(status.st_mode):
            directory, tar = guest_path(to), _tar.of_names(source, _ignore.names_in(daemon, source))
        else:
            _ignore.found_in_cwd(daemon, source)  # which refuses a file that is ignored
            directory, name = posixpath.split(_named(to, source))
            tar = _tar.of_file(source, name)
        steps.append({"upload": send(daemon, _calls.upload(tar)), "to": directory or "."})
    return steps


def upload_steps(daemon: Daemon, steps: Iterable[str | Mapping[StrPath, StrPath]]) -> list[Json]:
    if isinstance(steps, str | Mapping):
        raise UsageError("steps is a list of commands and copies")
    uploaded: list[Json] = []
    for step in steps:
        if isinstance(step, str):
            uploaded.append({"run": step})
        else:
            uploaded += [{"copy": copy} for copy in upload_copies(daemon, step)]
    return uploaded


def upload_image(daemon: Daemon, image: Path) -> str:
    """Upload a `docker save` file, a root's tar or a layout, and return the build's `image`."""
    if stat.S_ISDIR(_status_of(image).st_mode):
        return "upload:" + send(daemon, _calls.upload(_tar.of_directory(image, times=False)))
    with _local_files.naming(image), image.open("rb") as file:
        is_zstd = file.read(4) == b"\x28\xb5\x2f\xfd"  # which tarfile cannot look into
    if not (is_zstd or tarfile.is_tarfile(image)):
        raise UsageError(f"{os.fspath(image)!r} is no image: it is not a tar file")
    with _local_files.reading(image) as chunks:
        return "upload:" + send(daemon, _calls.upload(chunks))


def _status_of(source: Path) -> os.stat_result:
    with _local_files.naming(source):
        status = source.stat()
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise UsageError(f"{os.fspath(source)!r} is neither a file nor a directory")
    return status


def _named(target: StrPath, source: Path) -> str:
    path = guest_path(target)
    if posixpath.basename(path) in ("", ".", ".."):
        return posixpath.join(path, source.name)
    return path
