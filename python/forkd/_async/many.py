"""One function on many things at once, where a failure hides no other result."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from forkd._asyncio.concurrency import gather, settled
from forkd._errors import UsageError

Item = TypeVar("Item")
Value = TypeVar("Value")

DEFAULT_CONCURRENCY = 128


async def outcomes(
    function: Callable[[Item], Awaitable[Value]],
    items: Sequence[Item],
    concurrency: int | None = None,
) -> list[Value | Exception]:
    """By default all at once, as far as the limit on open files allows."""
    if concurrency is not None and concurrency < 1:
        raise UsageError(f"concurrency is {concurrency}, and must be at least 1")

    async def outcome(item: Item) -> Value | Exception:
        try:
            return await settled(function(item))
        except Exception as error:
            return error

    return await gather([partial(outcome, item) for item in items], concurrency or _most_calls())


def _most_calls() -> int:
    if sys.platform == "win32":
        return 500
    import resource

    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(DEFAULT_CONCURRENCY, open_files // 5)  # a websocket on a thread takes up to four
