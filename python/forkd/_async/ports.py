"""A sandbox's `ports`."""

from __future__ import annotations

import builtins

from forkd import _calls
from forkd._async.client import AsyncClient
from forkd._records import Port


class AsyncPorts:
    """Brings a guest's TCP ports to the daemon's host."""

    def __init__(self, client: AsyncClient, sandbox_id: str) -> None:
        self._client = client
        self._sandbox_id = sandbox_id

    async def publish(self, port: int, host_addr: str | None = None) -> Port:
        """Listen on `host_addr`, by default a free port of loopback. Safe to repeat."""
        return await self._client.send(_calls.publish(self._sandbox_id, port, host_addr))

    async def list(self) -> builtins.list[Port]:
        return await self._client.send(_calls.list_ports(self._sandbox_id))

    async def unpublish(self, port: int | Port) -> None:
        """Stop listening, and end its connections."""
        number = port.port if isinstance(port, Port) else port
        await self._client.send(_calls.unpublish(self._sandbox_id, number))
