"""Streams and leases, as sandboxes, scripts and the daemon come and go."""

import asyncio
import os
import subprocess
import sys
import threading

import httpx
import pytest

import forkd
from forkd import Sandbox
from support import PATIENCE_SECS, ROOT, both_clients, eventually, run, run_python

pytestmark = pytest.mark.usefixtures("daemon")


def test_a_stream_loses_and_repeats_nothing_until_a_rollback(api):
    with api.Sandbox() as sb:
        counter = sb.commands.start("seq 1 600000; read")  # more than is sent ahead of the reader
        tags = []
        upsets = [lambda: tags.append(sb.branch()), sb.pause, lambda: run("forkd", "stop")]
        expected, text = "".join(f"{n}\n" for n in range(1, 600001)), ""
        for chunk in counter:
            text += chunk.text
            if upsets:
                upsets.pop(0)()
            if len(text) >= len(expected):
                break
        assert (text == expected, upsets) == (True, [])

        threading.Timer(0.2, sb.rollback, tags).start()
        with pytest.raises(forkd.RolledBackError):
            counter.wait()
        with pytest.raises(forkd.RolledBackError):
            counter.send("\n")


@both_clients
def test_a_group_streams_and_events_follow_it(api):
    with api.Sandbox.events(timeout=PATIENCE_SECS) as events, api.Sandbox.spawn(3) as children:
        first, dead, last = children
        dead.kill()
        processes = children.start("hostname")
        said = {child.id: getattr(item, "text", None) for child, item in processes}
        assert said == {first.id: f"{first.id}\n", dead.id: None, last.id: f"{last.id}\n"}
        kinds = [type(outcome) for outcome in processes.wait()]
        assert kinds == [forkd.CommandResult, forkd.NotFoundError, forkd.CommandResult]
        assert children.start_code("6 * 7").wait()[2].result == "42"

        created = set()
        for event in events:
            if event.type == "sandbox.removed":
                break
            created.add(event.sandbox.id)
        assert (event.id, created) == (dead.id, {first.id, dead.id, last.id})


@pytest.mark.slow
def test_the_sandbox_of_a_killed_script_is_paused():
    program = """
import forkd, sys
held, kept = forkd.Sandbox(lease_secs=3), forkd.Sandbox(keep=True)
held.eval("x = 5")
print(held.id, kept.id, flush=True)
sys.stdin.read()
"""
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=env, text=True, **pipes) as script:
        held, kept = map(Sandbox.connect, script.stdout.readline().split())
        # One that nobody renews shows that a lease's time has passed.
        [orphan] = forkd.Controller().spawn_sandboxes("python", lease_secs=4)
        eventually(lambda: Sandbox.connect(orphan["id"]).info().state == "paused")
        assert held.info().state == "running"
        script.kill()
    eventually(lambda: held.info().state == "paused")
    assert held.info().abandoned_at_unix
    assert (kept.info().state, kept.info().lease_secs) == ("running", None)

    held.keep()
    assert (held.eval("x"), held.info().abandoned_at_unix) == ("5", None)
    forkd.SandboxGroup(Sandbox.list()).kill()


def test_the_exit_of_a_forked_process_kills_nothing():
    program = """
import os, sys, forkd
with forkd.Sandbox() as sb:
    if os.fork() == 0:
        sys.exit()
    os.wait()
    print(sb.eval("6 * 7"))
"""
    assert run_python("-c", program).stdout == "42\n"


def test_cancelling_as_the_reply_comes_leaves_no_sandbox(daemon, monkeypatch):
    async def main():
        starting, read = asyncio.current_task(), httpx.Response.aread

        async def never_arrive(response):
            monkeypatch.setattr(httpx.Response, "aread", read)
            starting.cancel()
            await asyncio.Event().wait()

        monkeypatch.setattr(httpx.Response, "aread", never_arrive)
        async with forkd.AsyncSandbox():
            pass

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert daemon.list_sandboxes() == []
