"""One microVM, forked from a snapshot."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from forkd import _calls, _reaper
from forkd._calls import DEFAULT_TIMEOUT_SECS, BranchMode, Json, SpawnOptions
from forkd._client import Client
from forkd._commands import Commands
from forkd._endpoint import setting
from forkd._errors import NotFoundError, UsageError
from forkd._group import SandboxGroup
from forkd._results import CommandResult, EvalResult, SandboxInfo
from forkd._wire import Call

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["CommandResult", "Sandbox"]


class Sandbox:
    """A child of the snapshot `tag`. Leaving its `with` block kills it.

    `timeout` is the default limit of its commands and evals, in seconds; 0 is no limit.
    One that is never killed ends with this interpreter, unless `keep` is set.

    With `spawn=False` nothing is started: the object drives the sandbox whose `guest_addr`
    is `target`, and never kills it.
    """

    DEFAULT_TAG: str = setting("FORKD_TAG") or _calls.DEFAULT_TAG
    DEFAULT_TARGET: str = setting("FORKD_TARGET") or "10.42.0.2:8888"

    def __init__(
        self,
        tag: str | None = None,
        target: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECS,
        *,
        spawn: bool = True,
        url: str | None = None,
        token: str | None = None,
        keep: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> None:
        client, tag = Client(url, token), tag or self.DEFAULT_TAG
        if spawn:
            target = _start(client, _calls.spawn(tag, 1, options), keep)[0].guest_addr
        elif options:
            raise UsageError(f"spawn=False starts nothing, so it takes no {', '.join(options)}")
        self._bind(client, tag, target or self.DEFAULT_TARGET, timeout, owned=spawn)
        self._killable = spawn

    def _bind(self, client: Client, tag: str, target: str, timeout: float, *, owned: bool) -> None:
        self.id = _calls.sandbox_id_of(target)
        self.tag = tag
        self.target = target
        self.timeout = timeout
        self.commands = Commands(self)
        self._client = client
        self._owned = owned
        self._killable = True

    @classmethod
    def _of(cls, client: Client, info: SandboxInfo, timeout: float, *, owned: bool) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._bind(client, info.snapshot_tag, info.guest_addr, timeout, owned=owned)
        return sandbox

    @classmethod
    def create(
        cls,
        tag: str | None = None,
        target: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECS,
        *,
        spawn: bool = True,
        url: str | None = None,
        token: str | None = None,
        keep: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> Self:
        """The same as calling the class."""
        return cls(tag, target, timeout, spawn=spawn, url=url, token=token, keep=keep, **options)

    @classmethod
    def spawn(
        cls,
        n: int,
        tag: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECS,
        url: str | None = None,
        token: str | None = None,
        keep: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> SandboxGroup:
        """Start `n` children in one call: all of them, or none."""
        client = Client(url, token)
        children = _start(client, _calls.spawn(tag or cls.DEFAULT_TAG, n, options), keep)
        return SandboxGroup(cls._of(client, info, timeout, owned=True) for info in children)

    @classmethod
    def connect(
        cls,
        id: str,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECS,
        url: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Find a sandbox that exists. Only an explicit `kill` ends it."""
        client = Client(url, token)
        info = client.send(_calls.get_sandbox(id).then(_calls.info_of))
        return cls._of(client, info, timeout, owned=False)

    @classmethod
    def list(
        cls,
        labels: Mapping[str, str] | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
    ) -> builtins.list[Self]:
        """Connect to every sandbox that has all of `labels`."""
        client = Client(url, token)
        found = client.send(_calls.list_sandboxes(labels).then(_calls.infos_of))
        return [cls._of(client, info, DEFAULT_TIMEOUT_SECS, owned=False) for info in found]

    def eval(self, code: str, timeout: float | None = None) -> str | None:
        """Run Python in the warm interpreter, whose variables last from call to call.

        Return the repr of a final expression, or None. Raise EvalError if the code does
        not finish well.
        """
        return _calls.value_of(self.run_code(code, timeout))

    def run_code(self, code: str, timeout: float | None = None) -> EvalResult:
        """Like `eval`, but return the output, the traceback and any error as well."""
        limit = self.timeout if timeout is None else timeout
        return self._client.send(_calls.run_code(self.id, code, limit))

    def fork(
        self,
        n: int = 1,
        *,
        timeout: float | None = None,
        keep: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> SandboxGroup:
        """Start `n` copies of it as it is now: all, or none. Options default to its own."""
        limit = self.timeout if timeout is None else timeout
        children = _start(self._client, _calls.fork(self.id, n, options), keep)
        return SandboxGroup(self._of(self._client, info, limit, owned=True) for info in children)

    def branch(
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
        return self._client.send(call.then(lambda snapshot: str(snapshot["tag"])))

    def rollback(self, tag: str) -> None:
        """Take a snapshot's memory and disk. Calls in flight raise RolledBackError."""
        self._client.send(_calls.rollback(self.id, tag))

    def pause(self) -> None:
        """Put it on disk and end its process. Any call that needs the guest wakes it."""
        self._client.send(_calls.act(self.id, "pause"))

    def resume(self) -> None:
        """Wake it now, so that the next call need not."""
        self._client.send(_calls.act(self.id, "resume"))

    def restart(self) -> None:
        """Boot it from its own disk, also after it has failed. Its memory is lost."""
        self._client.send(_calls.act(self.id, "restart"))

    def update(
        self,
        *,
        ttl_secs: float | None = None,
        idle_pause_secs: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Change what is given. `ttl_secs` counts from now, 0 is never, `labels` replaces all."""
        self._client.send(
            _calls.update(
                self.id, ttl_secs=ttl_secs, idle_pause_secs=idle_pause_secs, labels=labels
            )
        )

    def info(self) -> SandboxInfo:
        """Fetch its state, isolation, labels and use of memory."""
        return self._client.send(_calls.get_sandbox(self.id).then(_calls.info_of))

    def ping(self) -> dict[str, Any]:
        """Ask the guest whether it is there."""
        return self._client.send(_calls.act(self.id, "ping"))

    def kill(self) -> None:
        """End the sandbox and erase its disk. It is no error if it is gone already."""
        if not self._killable:
            return
        with suppress(NotFoundError):
            self._client.send(_calls.kill(self.id))
        self._killable = False
        _reaper.forget(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owned:
            self.kill()

    def __repr__(self) -> str:
        return f"<Sandbox {self.id} from {self.tag}>"


def _start(client: Client, call: Call[list[Json]], keep: bool) -> list[SandboxInfo]:
    children = client.send(call.then(_calls.infos_of))
    if not keep:
        for child in children:
            _reaper.watch(child.id, client)
    return children
