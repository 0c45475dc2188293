import asyncio
import inspect
import threading

import pytest

import forkd
from forkd import AsyncSandbox, Sandbox
from mock_websocket import EXIT, says
from support import PATIENCE_SECS, ROOT, run_python


def test_the_sync_client_is_generated_from_the_async_one_as_it_is_now():
    run_python(ROOT / "python/generate_sync.py", "--check")


def test_every_async_class_is_public_beside_its_twin():
    for name in (name for name in forkd.__all__ if name.startswith("Async")):
        twins = getattr(forkd, name), getattr(forkd, name.removeprefix("Async"))
        methods = [
            {
                name: list(inspect.signature(method).parameters)
                for name, method in inspect.getmembers(twin, callable)
                if not name.startswith("_")
            }
            for twin in twins
        ]
        assert twins[0].__name__ == name
        assert methods[0] == methods[1] != {}


def test_importing_loads_neither_asyncio_nor_websockets():
    program = "import sys, forkd; print({'asyncio', 'websockets'} & set(sys.modules))"
    assert run_python("-c", program).stdout == "set()\n"


def test_every_way_to_start_one(daemon):
    async def main():
        with pytest.raises(forkd.UsageError, match="not started"):
            await AsyncSandbox().eval("1")
        async with AsyncSandbox() as first, await AsyncSandbox.create() as second:
            third, forks = await AsyncSandbox(), await asyncio.create_task(first.fork())
            async with third, forks, second.fork(2) as children:
                return await children.map(lambda child: child.eval("x"))

    assert asyncio.run(main()) == ["sb-4", "sb-5"]
    assert daemon.killed() == [f"sb-{number}" for number in range(6)]


def test_loops_come_and_go_cleanly(daemon):
    daemon.talks += [says(b"a", b"b"), lambda ws: (ws.send({"type": "ready"}), ws.linger())]
    program = """
import asyncio, forkd
sb = asyncio.run(forkd.AsyncSandbox.create())
async def leave_things_open():
    global events
    async for _ in await sb.commands.start("x"):
        break
    events = await forkd.AsyncSandbox.events()
    return await sb.eval("x")
print(asyncio.run(leave_things_open()))
"""
    done = run_python("-X", "dev", "-c", program)
    assert (done.stdout, daemon.killed()) == ("sb-0\n", ["sb-0"])
    assert "Error" not in done.stderr


def test_a_callback_may_be_async(daemon):
    async def main():
        texts = asyncio.Queue()
        sb = await AsyncSandbox.connect("sb-1")
        await sb.commands.run("x", on_stdout=texts.put)
        return texts.get_nowait()

    daemon.talks.append(says(b"a", EXIT))
    assert asyncio.run(main()) == "a"


def test_a_feed_outlasts_a_cancelled_wait(daemon):
    given_up = threading.Event()

    def talk(websocket):
        websocket.send({"type": "ready"})
        given_up.wait(PATIENCE_SECS)
        websocket.send({"type": "snapshot.removed", "tag": "t"})
        websocket.linger()

    async def main():
        async with AsyncSandbox.events() as events:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(events), 0.05)
            given_up.set()
            return await anext(events)

    daemon.talks.append(talk)
    assert asyncio.run(main()).tag == "t"


def test_the_sync_client_works_inside_a_running_loop(daemon):
    async def cell():
        with Sandbox.spawn(2) as children:
            return children.eval("x"), children[0].commands.start("x").wait().stdout

    daemon.talks.append(says(b"a", EXIT))
    assert asyncio.run(cell()) == (["sb-0", "sb-1"], "a")
