"""One function on many items, each in a fork of its own."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from forkd._async.lifecycle import AsyncLifecycle, discard
from forkd._async.many import outcomes
from forkd._asyncio.concurrency import shielded
from forkd._errors import TransferError
from forkd._functions import Parcel

DEFAULT_FORKS = 16
_QUEUE_SECS = 600


async def fork_map(
    source: AsyncLifecycle,
    function: Callable[[Any], object],
    items: Iterable[Any],
    concurrency: int,
    timeout: float | None,
    options: Mapping[str, Any],
) -> list[Any]:
    parcel = Parcel(function)
    packed = [_pack(parcel, item) for item in items]
    if not packed:
        return []
    # The function is loaded once, in a fork that is then paused, so all items start alike.
    [base] = await source._fork(1, **{"wait_secs": _QUEUE_SECS, "checkpoints": False, **options})

    async def apply(arguments: bytes | TransferError) -> object:
        if isinstance(arguments, TransferError):
            raise arguments
        [child] = await base._fork(1, lease_secs=options.get("lease_secs"))
        try:
            return parcel.result(await child._evaluate(parcel.apply(arguments), timeout, title))
        finally:
            await shielded(lambda: discard(child._client, [child.id]))
            advance()

    try:
        title = f"{parcel.name}(…)"
        parcel.result(await base._evaluate(parcel.prepare(), None, f"# load {parcel.name}"))
        await base.pause()
        with _progress(parcel.name, sum(isinstance(each, bytes) for each in packed)) as advance:
            return await outcomes(apply, packed, concurrency)
    finally:
        await shielded(lambda: discard(base._client, [base.id]))


def _pack(parcel: Parcel, item: object) -> bytes | TransferError:
    try:
        return parcel.arguments((item,), {})
    except TransferError as error:
        return error


@contextmanager
def _progress(name: str, total: int) -> Iterator[Callable[[], object]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from tqdm import tqdm  # which takes as long to import as this package

    with tqdm(desc=name, total=total, unit="fork") as bar:
        yield bar.update
