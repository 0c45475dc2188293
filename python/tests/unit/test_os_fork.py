"""A child of os.fork() unwinds through its parent's `with` blocks, and must end nothing."""

import threading

from mock_websocket import EXIT, says
from support import PATIENCE_SECS, run_python

FORK = """
import asyncio, os, sys, threading, forkd
def fork_and_exit():
    if os.fork() == 0:
        sys.exit()
    os.wait()
"""


def steps(daemon):
    return [(each.method, each.path.split("/")[-1]) for each in daemon.requests]


def test_sandboxes_groups_and_processes_live_on(daemon):
    program = """
with forkd.Sandbox() as sb, sb.fork(1) as group, sb.commands.start("x"), group.start("x"):
    fork_and_exit()
    sb.ping()
"""
    run_python("-c", FORK + program)
    methods = [method for method, _ in steps(daemon)]
    assert steps(daemon)[4] == ("POST", "ping")
    assert methods == ["POST"] * 5 + ["DELETE"] * 4


def test_the_same_with_asyncio(daemon):
    program = """
async def hold(started, forked):
    async with forkd.AsyncSandbox() as sb, sb.fork(1):
        started.set()
        await forked.wait()  # which the child's asyncio.run cancels
        await sb.ping()
async def main():
    started, forked = asyncio.Event(), asyncio.Event()
    holding = asyncio.create_task(hold(started, forked))
    await started.wait()
    fork_and_exit()
    forked.set()
    await holding
asyncio.run(main())
"""
    run_python("-c", FORK + program)
    assert [what for _, what in steps(daemon)] == ["sandboxes", "fork", "ping", "sb-1", "sb-0"]
    assert len({each.client_port for each in daemon.requests}) == 1, "its connection broke"


def test_no_thread_is_ending_when_a_call_returns(daemon):
    """It would hold a lock of OpenSSL, which the child would wait for."""
    program = """
threads = set()
threading.settrace(lambda *_: threads.add(threading.current_thread()))
for _ in range(30):
    with forkd.Sandbox() as sb, sb.fork(2) as group:
        group.run("true")
print(len(threads), sum(thread.is_alive() for thread in threads))
"""
    started, alive = map(int, run_python("-c", FORK + program).stdout.split())
    assert 0 < started == alive < 30


def test_open_streams_go_on(daemon):
    program = """
sb = forkd.Sandbox.connect("sb-1")
with forkd.Sandbox.events() as events:
    for chunk in sb.commands.start("x"):
        print(chunk.text, flush=True)
        if chunk.text == "a":
            fork_and_exit()
            sb.ping()
    print(next(events).tag)
"""
    forked = threading.Event()

    def events(websocket):
        websocket.send({"type": "ready"})
        forked.wait(PATIENCE_SECS)
        websocket.send({"type": "snapshot.removed", "tag": "t"})
        websocket.linger()

    daemon.script += [daemon.usual_answer] * 2 + [lambda _: forked.set() or (200, {})]
    daemon.talks += [events, says(b"a", lambda: forked.wait(PATIENCE_SECS), b"b", EXIT)]
    assert run_python("-c", FORK + program).stdout.split() == ["a", "b", "t"]
    assert daemon.killed() == []
