"""What sessions, fork_map and Harbor's adapter cost, each as a ratio to the plain call.

It needs the extra `harbor`, and uses the daemon that the environment names.
"""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median

from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

from forkd import AsyncSandbox, AsyncSnapshot
from forkd.integrations.harbor import ForkdEnvironment

ITEMS, ATTEMPTS = 100, 8

Work = Callable[[], Awaitable[object]]


async def timed(work: Work) -> float:
    began = time.perf_counter()
    await work()
    return (time.perf_counter() - began) * 1000


def report(what: str, ours: float, plain: float) -> None:
    print(f"{what}: {ours:.1f} ms over {plain:.1f} ms is {ours / plain:.2f}", flush=True)


async def compare(what: str, turns: int, ours: Work, plain: Work) -> None:
    """They take turns, so that a busy host slows both."""
    times = [(await timed(ours), await timed(plain)) for _ in range(turns)]
    report(what, *map(median, zip(*times, strict=True)))


async def sessions(sb: AsyncSandbox) -> None:
    await compare(
        "a session's command, over commands.run",
        50,
        lambda: sb.shell().run("/bin/true", check=True),
        lambda: sb.commands.run("/bin/true", check=True),
    )


async def mapping(sb: AsyncSandbox) -> None:
    async def mapped() -> None:
        assert await sb.fork_map(lambda n: n + 1, range(ITEMS)) == [*range(1, ITEMS + 1)]

    async def by_hand() -> None:
        async with sb.fork(ITEMS) as children:
            assert await children.eval("1 + 1") == ["2"] * ITEMS

    await compare(f"fork_map, over one fork({ITEMS}) with an eval in each", 3, mapped, by_hand)


async def attempts(task: Path) -> None:
    (task / "Dockerfile").write_text("FROM snapshot://python\nWORKDIR /app\n")
    ours, plain = [], []
    for attempt in range(ATTEMPTS):
        paths = TrialPaths(task / "trial")
        trial = ForkdEnvironment(task, "bench", f"attempt-{attempt}", paths, EnvironmentConfig())
        ours.append(await timed(partial(trial.start, force_build=False)))
        tag = trial.sandbox.tag
        await trial.stop(delete=True)
        spawned = AsyncSandbox(tag)
        plain.append(await timed(spawned.__aenter__))
        await spawned.kill()
    await (await AsyncSnapshot.get(tag)).delete()
    report("a later attempt of Harbor's, over a spawn", median(ours[1:]), median(plain[1:]))


async def main() -> None:
    async with AsyncSandbox(timeout=600) as sb:
        await sessions(sb)
        await mapping(sb)
    with tempfile.TemporaryDirectory() as task:
        await attempts(Path(task))


if __name__ == "__main__":
    asyncio.run(main())
