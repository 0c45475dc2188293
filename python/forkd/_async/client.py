"""Takes calls to the right daemon, and gets a local one ready when a call needs it."""

import secrets
import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from forkd import _calls
from forkd._async import transport
from forkd._async.channel import AsyncChannel
from forkd._async.interrupts import AsyncOnInterrupt
from forkd._asyncio.concurrency import blocking, settled, sleep, undoable
from forkd._daemon import Daemon
from forkd._endpoint import Endpoint
from forkd._errors import (
    ConflictError,
    ControllerError,
    DaemonConnectionError,
    ForkdError,
    NotConnectedError,
    NotFoundError,
    ReplyLostError,
)
from forkd._wire import Call, Json, Reply, decode_message

DEFAULT_PATIENCE_SECS = 60.0
_RETRY_SECS = 10.0
_WITHDRAW_SECS = 30.0
_MAX_LINE_BYTES = 16 << 20
_FIRST_DELAY_SECS, _MAX_DELAY_SECS = 0.05, 2.0

OnText = Callable[[str], object]
Undo = Callable[[Reply], Awaitable[object]]

_shown_remakes: dict[str, OnText] = {}


class AsyncClient:
    def __init__(self, daemon: Daemon, patience: float | None = DEFAULT_PATIENCE_SECS) -> None:
        self.daemon = daemon
        self.patience = patience

    async def send(self, call: Call[Reply], undo: Undo[Reply] | None = None) -> Reply:
        """With `undo`, a repeatable call that is interrupted at any moment leaves nothing."""
        try:
            return await self._send(call, undo)
        except (NotFoundError, ConflictError) as error:
            if call.remake_tag and "is being remade" in str(error):
                await self._show_remake(call.remake_tag)
            elif not await self.prepare(_calls.remedy(call, error)):
                raise
        return await self._send(replace(call, remake_tag=None), undo)

    async def _show_remake(self, tag: str) -> None:
        """Print its steps, unless another call does that already. Raise its failure."""

        def show(text: str) -> None:
            for line in text.splitlines():
                if line.startswith("=> ") and line.isprintable():
                    print("forkd:", line[3:], file=sys.stderr)

        url = await self.url_of(_calls.build_log(tag, 0))
        if _shown_remakes.setdefault(url, show) is not show:
            return
        try:
            await self.follow_build(tag, show, patience=0)
        except (DaemonConnectionError, NotFoundError):
            pass  # the spawn waits for it all the same
        finally:
            del _shown_remakes[url]

    async def follow_build(self, tag: str, on_log: OnText | None, patience: float | None) -> None:
        """Wait for the build's end. `patience` is how long a broken connection is tried again."""
        retries, offset = AsyncRetries(patience), 0
        while True:
            try:
                async with aclosing(self.messages(_calls.build_log(tag, offset))) as messages:
                    async for message in messages:
                        if message["type"] == "done":
                            return
                        if message["type"] == "log":
                            retries.reset()
                            offset = message["offset"]
                            if on_log:
                                await settled(on_log(message["text"]))
            except DaemonConnectionError as error:
                await retries.pause_after(error)

    async def prepare(self, command: tuple[str, ...]) -> bool:
        """Run a `forkd` command for the daemon, if it is our own."""
        local = self.daemon.local
        if not (command and local and (await self._endpoint()).owned):
            return False
        await blocking(lambda: local.prepare(command))
        return True

    async def stream(self, call: Call[None]) -> AsyncGenerator[bytes, None]:
        endpoint = await self._endpoint()
        for is_last in (False, True):
            try:
                async with aclosing(transport.stream(endpoint, call, self.patience)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except NotConnectedError as error:
                if is_last:
                    raise
                endpoint = await self._instead_of(endpoint, error)

    async def messages(self, call: Call[None]) -> AsyncGenerator[Json, None]:
        """A reply of JSON lines, which a line and not its length ends."""
        pending = b""
        async with aclosing(self.stream(call)) as chunks:
            async for chunk in chunks:
                *lines, pending = (pending + chunk).split(b"\n")
                for line in filter(bytes.strip, lines):
                    yield decode_message(line, await self.url_of(call))
                if len(pending) > _MAX_LINE_BYTES:
                    raise ControllerError(200, "an endless line", await self.url_of(call))
        raise DaemonConnectionError(f"the daemon ended {await self.url_of(call)} early")

    async def channel(self, path: str) -> AsyncChannel:
        return await self._reach(lambda where: AsyncChannel(where, path).open(self.patience))

    async def url_of(self, call: Call[Reply]) -> str:
        return (await self._endpoint()).url + call.path

    async def _send(self, call: Call[Reply], undo: Undo[Reply] | None) -> Reply:
        if not call.is_repeatable:
            return await self._attempt(call)
        keyed = replace(call, key=secrets.token_hex(16))
        if undo is None:
            return await self._persist(keyed)
        endpoint = await self._endpoint()

        async def withdraw() -> None:
            """The daemon gives up a call whose caller hangs up, unless it has just finished it."""
            replay = replace(keyed, is_replay_only=True, long=False)
            with suppress(ForkdError):
                where = self.daemon.known_endpoint() or endpoint
                await undo(await transport.send(where, replay, _WITHDRAW_SECS))

        async def begin() -> Reply:
            async with AsyncOnInterrupt(withdraw):
                return await self._persist(keyed)

        return await undoable(begin, undo)

    async def _persist(self, keyed: Call[Reply]) -> Reply:
        retries, has_broken = AsyncRetries(_RETRY_SECS), False
        while True:
            try:
                return await self._attempt(keyed)
            except DaemonConnectionError as error:
                # A daemon that was never reached is absent, and one that was may be restarting.
                has_broken = has_broken or isinstance(error, ReplyLostError)
                if not has_broken:
                    raise
                await retries.pause_after(error)

    async def _attempt(self, call: Call[Reply]) -> Reply:
        return await self._reach(lambda where: transport.send(where, call, self.patience))

    async def _reach(self, use: Callable[[Endpoint], Awaitable[Reply]]) -> Reply:
        endpoint = await self._endpoint()
        try:
            return await use(endpoint)
        except NotConnectedError as error:
            endpoint = await self._instead_of(endpoint, error)
        return await use(endpoint)

    async def _endpoint(self) -> Endpoint:
        return self.daemon.known_endpoint() or await blocking(self.daemon.endpoint)

    async def _instead_of(self, refused: Endpoint, error: NotConnectedError) -> Endpoint:
        local = self.daemon.local
        if local is None:
            raise error
        return await blocking(lambda: local.endpoint(refused))


class AsyncRetries:
    """Paces the attempts at something that can safely be repeated."""

    def __init__(self, patience: float | None) -> None:
        self._patience = patience
        self.reset()

    def reset(self) -> None:
        self._failing_since: float | None = None
        self._delay = _FIRST_DELAY_SECS

    async def pause_after(self, error: ForkdError, deadline: float | None = None) -> None:
        """Raise the error, unless it may pass and has not gone on for too long."""
        # A proxy answers 502 or 504 for a daemon that is restarting.
        may_pass = isinstance(error, DaemonConnectionError) or (
            isinstance(error, ControllerError) and error.status in (502, 503, 504)
        )
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        is_late = self._patience is not None and now - self._failing_since >= self._patience
        if not may_pass or is_late or (deadline is not None and now >= deadline):
            raise error
        await sleep(self._delay)
        self._delay = min(2 * self._delay, _MAX_DELAY_SECS)
