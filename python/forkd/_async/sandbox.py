"""One microVM, forked from a snapshot."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from typing_extensions import Self, Unpack

from forkd import _calls
from forkd._async.client import AsyncClient
from forkd._async.exploring import AsyncExploring
from forkd._async.feed import AsyncFeed, event_messages
from forkd._async.group import AsyncGroup
from forkd._async.lifecycle import start_children
from forkd._async.mapping import DEFAULT_FORKS, fork_map
from forkd._asyncio.concurrency import Startable, shielded
from forkd._asyncio.starting import opening
from forkd._calls import DEFAULT_TIMEOUT_SECS
from forkd._daemon import Daemon
from forkd._endpoint import setting
from forkd._errors import UsageError
from forkd._options import SpawnOptions
from forkd._records import Event, HistoryEntry, SandboxInfo, event_of
from forkd._tags import Tagged, source_of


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
            [info] = await start_children(client, partial(_calls.spawn, name, 1), options, keep)
            self._bind(client, name, info.guest_addr, timeout, owned=True)

        if spawn:
            self._begin(start)
        elif options:
            raise UsageError(f"spawn=False starts nothing, so it takes no {', '.join(options)}")
        else:
            self._bind(client, name, target or self.DEFAULT_TARGET, timeout, owned=False)
            self._killable = False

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
        children = await start_children(client, partial(_calls.spawn, name, n), options, keep)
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
        info = await client.send(_calls.get_sandbox(id).into(SandboxInfo))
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
        found = await client.send(_calls.list_sandboxes(labels).into_list(SandboxInfo))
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
        return AsyncSandboxGroup(await self._fork(n, at=at, timeout=timeout, keep=keep, **options))

    async def fork_map(
        self,
        function: Callable[[Any], object],
        items: Iterable[Any],
        *,
        concurrency: int = DEFAULT_FORKS,
        timeout: float | None = None,
        **options: Unpack[SpawnOptions],
    ) -> builtins.list[Any]:
        """`call` a function with each item, each in a fresh fork of it as it is now.

        Results keep the items' order, with the exception in the place of one that failed.
        `timeout` is for each item, and `options` are those of a fork.
        """
        return await fork_map(self, function, items, concurrency, timeout, options)

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._owned and not self._is_inherited:
            await shielded(self.kill)

    def __repr__(self) -> str:
        state = f"{self.id} from {self.tag}" if hasattr(self, "id") else "not started"
        return f"<AsyncSandbox {state}>"


class AsyncSandboxGroup(AsyncGroup[AsyncSandbox]):
    """A sequence of sandboxes. Leaving its `with` block kills them all.

    Results keep the sandboxes' order, with the exception in the place of one that failed.
    Callbacks get the sandbox as their first argument, and are called one at a time.
    """
