"""A sandbox's `outbox`."""

from __future__ import annotations

import builtins

from forkd import _exploring_calls
from forkd._async.client import AsyncClient
from forkd._records import OutboxItem


class AsyncOutbox:
    """The actions that code in the guest has queued with `forkd.outbox`."""

    def __init__(self, client: AsyncClient, sandbox_id: str) -> None:
        self._client = client
        self._sandbox_id = sandbox_id

    async def list(self) -> builtins.list[OutboxItem]:
        """Fetch those that were released, and then those that are still queued."""
        return await self._client.send(_exploring_calls.outbox(self._sandbox_id))

    async def release(self, source: str | None = None) -> builtins.list[OutboxItem]:
        """Carry out its queue, or that of the sandbox `source`, under its own network policy."""
        return await self._client.send(_exploring_calls.release(self._sandbox_id, source))

    async def resend(self, item: OutboxItem | str) -> OutboxItem:
        """Send a released item again, with the same idempotency key."""
        key = item.key if isinstance(item, OutboxItem) else item
        return (await self._client.send(_exploring_calls.release(self._sandbox_id, key=key)))[0]
