"""One microVM, forked from a snapshot."""

from __future__ import annotations

import builtins
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from forkd import _calls, _leases
from forkd._async.client import AsyncClient
from forkd._async.exploring import AsyncExploring
from forkd._async.feed import AsyncFeed, event_messages
from forkd._async.group import AsyncSandboxGroup
from forkd._async.unwanted import discard
from forkd._asyncio.concurrency import Startable, shielded
from forkd._asyncio.starting import opening
from forkd._calls import DEFAULT_TIMEOUT_SECS, BranchMode
from forkd._daemon import Daemon
from forkd._endpoint import setting
from forkd._errors import NotFoundError, UsageError
from forkd._options import NetworkPolicy, Secret, SpawnOptions
from forkd._records import Denial, Event, HistoryEntry, SandboxInfo, event_of
from forkd._tags import Tagged, source_of, tag_of
from forkd._wire import Call, Json

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncSandbox(AsyncExploring, Startable):
    """A child of the snapshot `tag`. Leaving its `with` block kills it.

    `timeout` is the default limit of its commands and evals, in seconds; 0 is no limit.
    Unless `keep` is set, it ends with this interpreter, and is paused if the interpreter dies.

    With `spawn=False` nothing is started: the object drives the sandbox whose `guest_addr`
    is `target`, and never kills it.
    """

    DEFAULT_TAG: str = setting("FORKD_TAG") or _calls.DEFAULT_TAG
    DEFAULT_TARGET: str = setting("FORKD_TARGET") or "10.42.0.2:8888"

    def __init__(
        self,
        tag: str | Tagged | None = None,
        target: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECS,
        *,
        spawn: bool = True,
        url: str | None = None,
        token: str | None = None,
        keep: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> None:
        daemon, name = source_of(tag or self.DEFAULT_TAG, url, token)
        client = AsyncClient(daemon)

        async def start() -> None:
            [info] = await _start(client, lambda each: _calls.spawn(name, 1, each), options, keep)
            self._bind(client, name, info.guest_addr, timeout, owned=True)

        if spawn:
            self._begin(start)
        elif options:
            raise UsageError(f"spawn=False starts nothing, so it takes no {', '.join(options)}")
        else:
            self._bind(client, name, target or self.DEFAULT_TARGET, timeout, owned=False)
            self._killable = False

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

    @classmethod
    @opening
    async def create(
        cls,
        tag: str | Tagged | None = None,
        target: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECS,
        *,
        spawn: bool = True,
        url: str | None = None,
        token: str | None = None,
        keep: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> Self:
        """Start one, with the arguments of the class."""
        made = cls(tag, target, timeout, spawn=spawn, url=url, token=token, keep=keep, **options)
        await made._started()
        return made

    @classmethod
    @opening
    async def spawn(
        cls,
        n: int,
        tag: str | Tagged | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECS,
        url: str | None = None,
        token: str | None = None,
        keep: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> AsyncSandboxGroup:
        """Start `n` children in one call: all of them, or none."""
        daemon, name = source_of(tag or cls.DEFAULT_TAG, url, token)
        client = AsyncClient(daemon)
        children = await _start(client, lambda each: _calls.spawn(name, n, each), options, keep)
        return AsyncSandboxGroup(cls._of(client, info, timeout, owned=True) for info in children)

    @classmethod
    @opening
    async def connect(
        cls,
        id: str,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECS,
        url: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Find a sandbox that exists. Only an explicit `kill` ends it."""
        client = AsyncClient(Daemon(url, token))
        info = await client.send(_calls.get_sandbox(id).then(_calls.info_of))
        return cls._of(client, info, timeout, owned=False)

    @classmethod
    async def list(
        cls,
        labels: Mapping[str, str] | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
    ) -> builtins.list[Self]:
        """Connect to every sandbox that has all of `labels`."""
        client = AsyncClient(Daemon(url, token))
        found = await client.send(_calls.list_sandboxes(labels).then(_calls.infos_of))
        return [cls._of(client, info, DEFAULT_TIMEOUT_SECS, owned=False) for info in found]

    @classmethod
    @opening
    async def events(
        cls, *, timeout: float | None = None, url: str | None = None, token: str | None = None
    ) -> AsyncFeed[Event]:
        """Follow all sandboxes and snapshots as they come, change and go.

        After `timeout` seconds without an event, the feed raises WaitTimeoutError and ends.
        """
        client = AsyncClient(Daemon(url, token))
        return await AsyncFeed(event_messages(client, timeout), event_of)._ready()

    @opening
    async def fork(
        self,
        n: int = 1,
        *,
        at: HistoryEntry | int | None = None,
        timeout: float | None = None,
        keep: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> AsyncSandboxGroup:
        """Start `n` copies of it as it is now: all, or none. Options default to its own.

        With `at`, a step of its history, they start from the checkpoint before that step.
        """
        step = at.index if isinstance(at, HistoryEntry) else at
        limit = self.timeout if timeout is None else timeout
        client = self._client
        fields = {**options, "at": step}
        children = await _start(client, lambda each: _calls.fork(self.id, n, each), fields, keep)
        return AsyncSandboxGroup(self._of(client, info, limit, owned=True) for info in children)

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
        await self._client.send(_calls.rollback(self.id, tag_of(tag)))

    async def pause(self) -> None:
        """Put it on disk and end its process. Any call that needs the guest wakes it."""
        _pass_on_warning(await self._client.send(_calls.act(self.id, "pause")))

    async def resume(self, *, wait_secs: float | None = None) -> None:
        """Wake it now, so that the next call need not. `wait_secs` defaults to its spawn's."""
        await self._client.send(_calls.resume(self.id, wait_secs))

    async def restart(self) -> None:
        """Boot it from its own disk, also after it has failed, and start its template again."""
        _pass_on_warning(await self._client.send(_calls.act(self.id, "restart")))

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
        call = _calls.update(self.id, **limits, **egress, labels=labels, checkpoints=checkpoints)
        await self._client.send(call)

    async def keep(self) -> None:
        """End its lease, as if it had been started with `keep=True`."""
        await self._client.send(_calls.update(self.id, lease_secs=0))
        _leases.release([self.id])

    async def denials(self) -> builtins.list[Denial]:
        """Fetch what its network policy has stopped."""
        return await self._client.send(_calls.denials(self.id))

    async def info(self) -> SandboxInfo:
        """Fetch its state, isolation, labels and use of memory."""
        return await self._client.send(_calls.get_sandbox(self.id).then(_calls.info_of))

    async def kill(self) -> None:
        """End the sandbox and erase its disk. It is no error if it is gone already."""
        if not self._killable:
            return
        with suppress(NotFoundError):
            await self._client.send(_calls.kill(self.id))
        self._killable = False
        _leases.release([self.id])

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._owned and not self._is_inherited:
            await shielded(self.kill)

    def __repr__(self) -> str:
        state = f"{self.id} from {self.tag}" if hasattr(self, "id") else "not started"
        return f"<AsyncSandbox {state}>"


async def _start(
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

    def hold(children: list[SandboxInfo]) -> list[SandboxInfo]:
        if not keep:
            _leases.hold(client.daemon, [child.id for child in children], lease or 0)
        return children

    call = call_with({**options, "lease_secs": lease}).then(_calls.infos_of).then(hold)
    children = await client.send(call, undo=lambda born: discard(client, (c.id for c in born)))
    for child in children:
        _pass_on_warning(vars(child))
    return children


def _pass_on_warning(reply: Json) -> None:
    """Say what a boot or a capture could not do."""
    if warning := reply.get("warning"):
        warnings.warn(f"{reply.get('id') or reply['tag']}: {warning}", stacklevel=3)
