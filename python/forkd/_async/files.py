"""A sandbox's or a volume's `files`."""

import builtins
import io
import warnings
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from forkd import _transfer
from forkd._async.client import AsyncClient
from forkd._async.feed import AsyncFeed
from forkd._asyncio.concurrency import blocking
from forkd._asyncio.starting import opening
from forkd._calls import StrPath
from forkd._errors import GuestFileNotFoundError, NotTextError, UsageError
from forkd._file_calls import FileCalls, event_of, guest_path, info_of
from forkd._local_files import CHUNK_BYTES, as_bytes, chunks_of
from forkd._records import FileEvent, FileInfo


class AsyncFiles:
    """A guest's files, or with `service` those of that Compose service's container.

    Each method acts as `user`, and a relative path starts where commands do.
    """

    def __init__(self, client: AsyncClient, base: str) -> None:
        self._client = client
        self._base = base
        self._calls_as = partial(FileCalls, base)

    async def read(
        self,
        path: StrPath,
        *,
        encoding: str = "utf-8",
        user: str | None = None,
        service: str | None = None,
    ) -> str:
        content = await self.read_bytes(path, user=user, service=service)
        try:
            return content.decode(encoding)
        except UnicodeError as error:
            raise NotTextError(f"{path!r} is not text, so use read_bytes: {error}") from None
        except LookupError as error:
            raise UsageError(str(error)) from None

    async def read_bytes(
        self, path: StrPath, *, user: str | None = None, service: str | None = None
    ) -> bytes:
        return await self._read(path, user, service)

    async def _read(
        self, path: StrPath, user: str | None, service: str | None, enough: int | None = None
    ) -> bytes:
        with io.BytesIO() as content:
            async with aclosing(
                self._client.stream(self._calls_as(user, service).read(path))
            ) as chunks:
                async for chunk in chunks:
                    content.write(chunk)
                    if enough is not None and content.tell() >= enough:
                        break
            return content.getvalue()

    async def write(
        self,
        path: StrPath,
        data: str | bytes | IO[bytes] | IO[str],
        *,
        mode: int | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> None:
        """Write text as UTF-8, bytes, or the rest of an open file. Missing directories are made."""
        calls = self._calls_as(user, service)
        if isinstance(data, str | bytes) or not hasattr(data, "read"):
            content = as_bytes(data)  # type: ignore[arg-type]
            if len(content) <= CHUNK_BYTES:
                return await self._client.send(calls.write(path, content, mode))
            data = io.BytesIO(content)
        call = calls.write(path, chunks_of(data), mode)
        return await blocking(lambda: _transfer.send(self._client.daemon, call))

    async def list(
        self, path: StrPath = ".", *, user: str | None = None, service: str | None = None
    ) -> builtins.list[FileInfo]:
        """What is directly in a directory."""
        call = self._calls_as(user, service).at("GET", "/files/list", path)
        return await self._client.send(call.then(lambda found: [*map(info_of, found)]))

    async def stat(
        self,
        path: StrPath,
        *,
        follow: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> FileInfo:
        """Describe a file or a link, or with `follow` what the link leads to."""
        return await self._client.send(self._calls_as(user, service).stat(path, follow))

    async def exists(
        self, path: StrPath, *, user: str | None = None, service: str | None = None
    ) -> bool:
        try:
            await self.stat(path, user=user, service=service)
        except (GuestFileNotFoundError, NotADirectoryError):
            return False
        return True

    async def mkdir(
        self, path: StrPath, *, user: str | None = None, service: str | None = None
    ) -> None:
        """Make a directory and its parents, unless they exist."""
        body = {"path": guest_path(path)}
        await self._client.send(self._calls_as(user, service).post("/files/mkdir", body))

    async def remove(
        self, path: StrPath, *, user: str | None = None, service: str | None = None
    ) -> None:
        """Remove a file, or a directory with all that is in it."""
        await self._client.send(self._calls_as(user, service).at("DELETE", "/files", path))

    async def move(
        self,
        source: StrPath,
        target: StrPath,
        *,
        user: str | None = None,
        service: str | None = None,
    ) -> None:
        body = {"from": guest_path(source), "to": guest_path(target)}
        await self._client.send(self._calls_as(user, service).post("/files/move", body))

    @opening
    async def watch(
        self,
        path: StrPath,
        *,
        recursive: bool = False,
        timeout: float | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> AsyncFeed[FileEvent]:
        """Follow the changes in a directory, from now on.

        After `timeout` seconds without one, the feed raises WaitTimeoutError and ends.
        """
        if self._base.startswith("/v1/volumes/"):
            raise UsageError("a volume's files cannot be watched")
        flag = "true" if recursive else None
        call = self._calls_as(user, service).at("GET", "/files/watch", path, recursive=flag)
        messages = self._client.messages(replace(call, silence=timeout))
        return await AsyncFeed(messages, event_of)._ready()

    async def upload(
        self, local: StrPath, path: StrPath, *, user: str | None = None, service: str | None = None
    ) -> None:
        """Copy a file to `path`, or into it if that ends with "/"; or a directory's contents."""
        calls = self._calls_as(user, service)
        await blocking(lambda: _transfer.upload(self._client.daemon, calls, Path(local), path))

    async def download(
        self, path: StrPath, local: StrPath, *, user: str | None = None, service: str | None = None
    ) -> Path:
        """Copy a file to `local`, or into it if that is a directory; or a directory's contents.

        Return the copy's path. Nothing is written outside it, and no file appears half written.
        A warning names what cannot safely exist here, such as a link that leads outside.
        """
        calls = self._calls_as(user, service)
        copy, left_out = await blocking(
            lambda: _transfer.download(self._client.daemon, calls, path, local)
        )
        if left_out.count:
            examples = ", ".join(left_out.examples)
            warnings.warn(f"the download left out {left_out.count}: {examples}", stacklevel=2)
        return copy
