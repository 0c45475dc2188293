"""Directories that sandboxes share."""

import builtins

from typing_extensions import Self

from forkd._async.client import AsyncClient
from forkd._async.files import AsyncFiles
from forkd._calls import StrPath, segment
from forkd._daemon import Daemon
from forkd._errors import ConflictError
from forkd._file_calls import guest_path
from forkd._options import Mount
from forkd._records import VolumeInfo
from forkd._wire import Call


class AsyncVolume:
    """A volume that exists. Its `files` need no sandbox, and their paths start at its root."""

    def __init__(self, daemon: Daemon, name: str) -> None:
        self.name = name
        self._client = AsyncClient(daemon)
        self._path = f"/v1/volumes/{segment(name)}"
        self.files = AsyncFiles(self._client, self._path)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @classmethod
    async def create(
        cls, name: str, *, exist_ok: bool = False, url: str | None = None, token: str | None = None
    ) -> Self:
        """Make an empty one. If the name is taken, raise ConflictError unless `exist_ok`."""
        volume = cls(Daemon(url, token), name)
        try:
            await volume._client.send(Call("POST", "/v1/volumes", {"name": name}))
        except ConflictError:
            if not exist_ok:
                raise
        return volume

    @classmethod
    async def get(cls, name: str, *, url: str | None = None, token: str | None = None) -> Self:
        """Find one, or raise NotFoundError."""
        volume = cls(Daemon(url, token), name)
        await volume.info()
        return volume

    @classmethod
    async def list(cls, *, url: str | None = None, token: str | None = None) -> builtins.list[Self]:
        daemon = Daemon(url, token)
        found = await AsyncClient(daemon).send(Call("GET", "/v1/volumes").into_list(VolumeInfo))
        return [cls(daemon, each.name) for each in found]

    def at(self, path: StrPath, *, read_only: bool = False) -> Mount:
        """An entry for the spawn option `volumes`."""
        return {"name": self.name, "path": guest_path(path), "read_only": read_only}

    async def info(self) -> VolumeInfo:
        """Fetch its size, and the sandboxes that mount it."""
        return await self._client.send(Call("GET", self._path).into(VolumeInfo))

    async def clone(self, name: str) -> Self:
        """Make the volume `name`, as a copy of this one."""
        await self._client.send(Call("POST", self._path + "/clone", {"name": name}, long=True))
        return type(self)(self._client.daemon, name)

    async def delete(self) -> None:
        """Erase it, or raise ConflictError while a sandbox mounts it."""
        await self._client.send(Call("DELETE", self._path, long=True))
