"""A sandbox's `ports`."""

import builtins

from forkd._async.client import AsyncClient
from forkd._calls import given, segment
from forkd._records import Port
from forkd._wire import Call


class AsyncPorts:
    """Brings a guest's TCP ports to the daemon's host."""

    def __init__(self, client: AsyncClient, sandbox_path: str) -> None:
        self._client = client
        self._path = sandbox_path + "/ports"

    async def publish(self, port: int, host_addr: str | None = None) -> Port:
        """Listen on `host_addr`, by default a free port of loopback. Safe to repeat."""
        body = given({"port": port, "host_addr": host_addr})
        return await self._client.send(Call("POST", self._path, body, long=True).into(Port))

    async def list(self) -> builtins.list[Port]:
        return await self._client.send(Call("GET", self._path).into_list(Port))

    async def unpublish(self, port: int | Port) -> None:
        """Stop listening, and end its connections."""
        number = port.port if isinstance(port, Port) else port
        await self._client.send(Call("DELETE", f"{self._path}/{segment(str(number))}", long=True))
