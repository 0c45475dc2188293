"""A sandbox's `outbox`."""

import builtins
from typing import Any

from forkd._async.client import AsyncClient
from forkd._calls import given
from forkd._records import OutboxItem
from forkd._wire import Call, Json


class AsyncOutbox:
    """The actions that code in the guest has queued with `forkd.outbox`."""

    def __init__(self, client: AsyncClient, sandbox_path: str) -> None:
        self._client = client
        self._path = sandbox_path + "/outbox"

    async def list(self) -> builtins.list[OutboxItem]:
        """Fetch those that were released, and then those that are still queued."""
        return await self._client.send(Call("GET", self._path, long=True).into_list(OutboxItem))

    async def release(self, source: str | None = None) -> builtins.list[OutboxItem]:
        """Carry out its queue, or that of the sandbox `source`, under its own network policy."""
        return await self._release(given({"from": source}))

    async def resend(self, item: OutboxItem | str) -> OutboxItem:
        """Send a released item again, with the same idempotency key."""
        key = item.key if isinstance(item, OutboxItem) else item
        return (await self._release({"resend": [key]}))[0]

    async def _release(self, body: Json) -> builtins.list[OutboxItem]:
        call = Call[Any]("POST", self._path + "/release", body, long=True)
        return await self._client.send(call.into_list(OutboxItem))
