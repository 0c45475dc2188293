"""A start that is interrupted leaves no sandbox, whenever the daemon makes it."""

import asyncio
import threading

import pytest

import forkd
from forkd import AsyncSandbox
from mock_daemon import HANG_UP, failure, sandbox_record
from support import PATIENCE_SECS, press_ctrl_c

STARTS = {
    "one": lambda api: api.Sandbox.create(),
    "kept": lambda api: api.Sandbox.create(keep=True),
    "spawn": lambda api: api.Sandbox.spawn(1),
    "fork": lambda api: api.Sandbox.connect("sb-source").fork(),
    "controller": lambda _: forkd.Controller().spawn_sandboxes("python"),
}


def answer_starts(daemon, monkeypatch, answer):
    usual = daemon.usual_answer
    monkeypatch.setattr(
        daemon, "usual_answer", lambda r: answer(r) if r.method == "POST" else usual(r)
    )


@pytest.mark.parametrize("start", STARTS)
def test_the_reply_comes_after_the_interrupt(api, daemon, monkeypatch, start):
    def answer(_):
        press_ctrl_c()
        threading.Event().wait(0.1)
        return 201, [sandbox_record("sb-late")]

    answer_starts(daemon, monkeypatch, answer)
    with pytest.raises(KeyboardInterrupt):
        STARTS[start](api)
    assert daemon.killed() == ["sb-late"]


@pytest.mark.parametrize(
    ("replayed", "killed"),
    [((201, [sandbox_record("sb-late")]), ["sb-late"]), (failure(409, "conflict"), [])],
)
def test_a_slow_start_is_hung_up_on_and_its_reply_fetched(
    api, daemon, monkeypatch, replayed, killed
):
    for module in ("_threads", "_asyncio"):
        monkeypatch.setattr(f"forkd.{module}.concurrency.FINISH_SECS", 0.05)

    def wait_for_the_hang_up(request):
        press_ctrl_c()
        request.socket.settimeout(PATIENCE_SECS)
        request.socket.recv(1)
        return HANG_UP

    daemon.script += [wait_for_the_hang_up, replayed]
    with pytest.raises(KeyboardInterrupt):
        api.Sandbox.create(wait_secs=3600)
    first, again = daemon.requests[:2]
    assert again.headers["Idempotent-Replay-Only"] == "true"
    assert again.headers["Idempotency-Key"] == first.headers["Idempotency-Key"]
    assert (again.body, daemon.killed()) == (first.body, killed)


@pytest.mark.parametrize("cancels", [1, 2, 5])
def test_cancelling_at_every_turn_of_the_loop(daemon, cancels):
    async def use():
        async with AsyncSandbox() as sb, sb.fork(2):
            pass

    async def cancel_after(turns):
        task = asyncio.create_task(use())
        for _ in range(turns):
            await asyncio.sleep(0)
        for _ in range(cancels):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        return task.cancelled()

    async def main():
        turns = 0
        while await cancel_after(turns):
            turns += 1 + turns // 20
        # After a third cancellation the clean-up goes on in the background.
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(main())
    assert set(daemon.killed()) == {f"sb-{number}" for number in range(next(daemon.numbers))}


def test_ctrl_c_during_the_kill_does_not_spare_the_sandbox(daemon):
    def lose_it(request):
        press_ctrl_c()
        request.socket.recv(1)
        return HANG_UP

    with pytest.raises(KeyboardInterrupt), forkd.Sandbox():
        daemon.script.append(lose_it)
    assert daemon.killed() == ["sb-0", "sb-0"]
