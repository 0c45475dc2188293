"""The part of a sandbox that forks, saves, pauses and ends it."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from typing_extensions import Self

from forkd import _calls, _leases
from forkd._async.client import AsyncClient
from forkd._async.guest import AsyncGuest
from forkd._calls import BranchMode, given
from forkd._errors import ForkdError, NotFoundError, UsageError
from forkd._options import NetworkPolicy, Secret
from forkd._records import Denial, HistoryEntry, SandboxInfo
from forkd._tags import Tagged, tag_of
from forkd._wire import Call, Json

Child = TypeVar("Child", bound="AsyncLifecycle")


class AsyncLifecycle(AsyncGuest):
    def _bind(
        self, client: AsyncClient, tag: str, target: str, timeout: float, *, owned: bool
    ) -> None:
        super().__init__(client, _calls.sandbox_id_of(target), timeout)
        self.tag = tag
        self.target = target
        self._owned = owned
        self._killable = True
        self._owner_pid = os.getpid()

    @property
    def _is_inherited(self) -> bool:
        """A child of os.fork() leaves its parent's `with` blocks too, and must not end them."""
        return self._owner_pid != os.getpid()

    @classmethod
    def _of(cls, client: AsyncClient, info: SandboxInfo, timeout: float, *, owned: bool) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._bind(client, info.snapshot_tag, info.guest_addr, timeout, owned=owned)
        return sandbox

    async def _fork(
        self,
        n: int,
        *,
        at: HistoryEntry | int | None = None,
        timeout: float | None = None,
        keep: bool = False,
        **options: Any,
    ) -> list[Self]:
        step = at.index if isinstance(at, HistoryEntry) else at

        def fork(fields: Json) -> Call[list[Json]]:
            body = {"n": n, **given({**fields, "at": step})}
            return Call("POST", self._path + "/fork", body, long=True, is_repeatable=True)

        limit = self.timeout if timeout is None else timeout
        children = await start_children(self._client, fork, options, keep)
        return [self._of(self._client, info, limit, owned=True) for info in children]

    async def branch(
        self,
        tag: str | None = None,
        *,
        mode: BranchMode | None = None,
        wait: bool = True,
        labels: Mapping[str, str] | None = None,
        ttl_secs: float | None = None,
    ) -> str:
        """Save it as a snapshot, which outlives it, and return the tag. It runs on."""
        call = _calls.branch(self.id, wait, tag=tag, mode=mode, labels=labels, ttl_secs=ttl_secs)
        snapshot = await self._client.send(call)
        _pass_on_warning(snapshot)
        return str(snapshot["tag"])

    async def rollback(self, tag: str | Tagged) -> None:
        """Take a snapshot's memory and disk. Calls in flight raise RolledBackError."""
        await self._post("/rollback", {"tag": tag_of(tag)})

    async def pause(self) -> None:
        """Put it on disk and end its process. Any call that needs the guest wakes it."""
        _pass_on_warning(await self._post("/pause"))

    async def resume(self, *, wait_secs: float | None = None) -> None:
        """Wake it now, so that the next call need not. `wait_secs` defaults to its spawn's."""
        await self._post("/resume", given({"wait_secs": wait_secs}) or None)

    async def restart(self) -> None:
        """Boot it from its own disk, also after it has failed, and start its template again."""
        _pass_on_warning(await self._post("/restart"))

    async def update(
        self,
        *,
        ttl_secs: float | None = None,
        idle_pause_secs: float | None = None,
        labels: Mapping[str, str] | None = None,
        network: NetworkPolicy | None = None,
        secrets: Mapping[str, Secret] | None = None,
        checkpoints: bool | int | None = None,
    ) -> None:
        """Replace what is given. `ttl_secs` counts from now, and 0 is never."""
        limits = {"ttl_secs": ttl_secs, "idle_pause_secs": idle_pause_secs}
        egress = {"network": network, "secrets": secrets}
        body = given({**limits, **egress, "labels": labels, "checkpoints": checkpoints})
        await self._client.send(Call("PATCH", self._path, body, long=True))

    async def keep(self) -> None:
        """End its lease, as if it had been started with `keep=True`."""
        await self._client.send(Call("PATCH", self._path, {"lease_secs": 0}, long=True))
        _leases.release([self.id])

    async def denials(self) -> list[Denial]:
        """Fetch what its network policy has stopped."""
        return await self._client.send(
            Call("GET", self._path + "/network/denials").into_list(Denial)
        )

    async def info(self) -> SandboxInfo:
        """Fetch its state, isolation, labels and use of memory."""
        return await self._client.send(_calls.get_sandbox(self.id).into(SandboxInfo))

    async def kill(self) -> None:
        """End the sandbox and erase its disk. It is no error if it is gone already."""
        if not self._killable:
            return
        with suppress(NotFoundError):
            await self._client.send(_calls.kill(self.id))
        self._killable = False
        _leases.release([self.id])


async def start_children(
    client: AsyncClient,
    call_with: Callable[[Json], Call[list[Json]]],
    options: Mapping[str, Any],
    keep: bool,
) -> list[SandboxInfo]:
    lease = options.get("lease_secs")
    if keep and lease:
        raise UsageError("keep=True holds no lease, so it takes no lease_secs")
    if lease is None and not keep:
        lease = _leases.DEFAULT_LEASE_SECS

    def acquire_leases(children: list[SandboxInfo]) -> list[SandboxInfo]:
        if not keep:
            _leases.acquire(client.daemon, [child.id for child in children], lease or 0)
        return children

    call = call_with({**options, "lease_secs": lease}).into_list(SandboxInfo).then(acquire_leases)
    children = await client.send(call, undo=lambda born: discard(client, (c.id for c in born)))
    for child in children:
        _pass_on_warning(vars(child))
    return children


def _pass_on_warning(reply: Json) -> None:
    """Say what a boot or a capture could not do."""
    if warning := reply.get("warning"):
        warnings.warn(f"{reply.get('id') or reply['tag']}: {warning}", stacklevel=3)


async def discard(client: AsyncClient, ids: Iterable[str]) -> None:
    """Kill those whose start was interrupted. A failure leaves them to their leases."""
    listed = list(ids)
    with suppress(ForkdError):
        for sandbox_id in listed:  # one at a time, since the interpreter may be ending
            with suppress(NotFoundError):
                await client.send(replace(_calls.kill(sandbox_id), long=False))
    _leases.release(listed)
