"""Sandboxes whose start was interrupted, and which nobody has a handle on."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from forkd import _calls, _leases
from forkd._async.client import AsyncClient
from forkd._errors import ForkdError, NotFoundError


async def discard(client: AsyncClient, ids: Iterable[str]) -> None:
    """One at a time, since the interpreter may be ending. A failure leaves them to their leases."""
    listed = list(ids)
    with suppress(ForkdError):
        for sandbox_id in listed:
            with suppress(NotFoundError):
                await client.send(replace(_calls.kill(sandbox_id), long=False))
    _leases.release(listed)
