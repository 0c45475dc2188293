"""A task's image, Dockerfile or Compose file: built once, and forked for each trial."""

from contextlib import suppress

from typing_extensions import Unpack

from forkd import _calls
from forkd._async.client import AsyncClient
from forkd._async.interrupts import AsyncOnInterrupt
from forkd._async.sandbox import AsyncSandbox
from forkd._async.snapshot import submit_build
from forkd._asyncio.concurrency import Lock, blocking
from forkd._daemon import Daemon
from forkd._definition import Definition
from forkd._errors import ForkdError, NotFoundError
from forkd._options import SpawnOptions

# A harness has its own limit on the time to start.
_QUEUE_SECS = 24 * 3600


class AsyncEnvironment:
    """The daemon joins equal builds of other processes to this one's."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._client = AsyncClient(Daemon(None, None))
        self._building = Lock()
        self._is_built = definition.snapshot is not None

    async def build(self, *, no_cache: bool = False) -> None:
        """Only the first call has anything to do. The others wait for it."""
        async with self._building:
            if not self._is_built:
                await self._build(no_cache)
                self._is_built = True

    async def spawn(self, **options: Unpack[SpawnOptions]) -> AsyncSandbox:
        """It waits for capacity, and its commands have no time limit by default."""
        await self.build()
        options.setdefault("wait_secs", _QUEUE_SECS)
        if self.definition.snapshot is not None:
            return await AsyncSandbox.create(
                self.definition.snapshot, timeout=0, **(self.definition.sizes | options)
            )
        try:
            return await AsyncSandbox.create(self.definition.tag, timeout=0, **options)
        except NotFoundError:  # it may have been deleted since
            self._is_built = False
            await self.build()
            return await AsyncSandbox.create(self.definition.tag, timeout=0, **options)

    async def _build(self, no_cache: bool) -> None:
        client, tag = self._client, self.definition.tag
        request = await blocking(lambda: self.definition.upload(client.daemon))
        is_new = all(each["tag"] != tag for each in await client.send(_calls.list_snapshots()))

        async def stop() -> None:
            """A build would run on. Only deleting its tag stops it, so an earlier one is spared."""
            if is_new:
                with suppress(ForkdError):
                    await client.send(_calls.delete_snapshot(tag, False, False))

        async with AsyncOnInterrupt(stop):
            await submit_build(client, request | {"no_cache": no_cache}, None)
