"""What happens on the way out after Ctrl-C or cancellation."""

from collections.abc import Awaitable, Callable

from forkd._asyncio.concurrency import shielded


class AsyncOnInterrupt:
    """Cleans up after Ctrl-C or cancellation, and after no mere error."""

    def __init__(self, clean_up: Callable[[], Awaitable[object]]) -> None:
        self._clean_up = clean_up

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not issubclass(kind, Exception):
            await shielded(self._clean_up)
