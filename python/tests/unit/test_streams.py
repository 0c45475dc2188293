import json
import signal
import threading
from base64 import b64decode, b64encode

import pytest

import forkd
from mock_daemon import HANG_UP, failure, process_record
from mock_websocket import EXIT, says
from support import PATIENCE_SECS, eventually, press_ctrl_c

MIB = 1 << 20


@pytest.fixture
def sb(api, daemon):
    return api.Sandbox.connect("sb-1")


def test_text_is_whole_across_chunks_and_streams(daemon, sb):
    daemon.talks.append(says(b"a\xe2\x82", (1, b"\xc3"), b"\xac", (1, b"\xa9"), b"\xf0", EXIT))
    process = sb.commands.start("x")
    assert [(chunk.stream, chunk.data, chunk.text) for chunk in process] == [
        ("stdout", b"a\xe2\x82", "a"),
        ("stderr", b"\xc3", ""),
        ("stdout", b"\xac", "€"),
        ("stderr", b"\xa9", "é"),
        ("stdout", b"\xf0", ""),
        ("stdout", b"", "\ufffd"),
    ]
    assert (process.id, process.pid, process.wait()) == ("p-1", 9, forkd.CommandResult("", "", 0))


def test_a_dropped_connection_resumes_from_its_offset(daemon, sb):
    attaches = []

    def first(websocket):
        attaches.append(websocket.attach())
        websocket.output(b"ab\xc3")

    def repeats_a_byte(websocket):
        attaches.append(websocket.attach())
        websocket.offset -= 1
        websocket.output(b"\xc3\xa9c")
        websocket.send(EXIT)

    stopping = says({"type": "error", "error": "stopping", "code": "unavailable"})
    daemon.talks += [first, lambda _: None, stopping, repeats_a_byte]
    texts = []
    result = sb.commands.run("x", on_stdout=texts.append)
    assert (texts, result.stdout, result.truncated) == (["ab", "éc"], "abéc", False)
    assert [(each["offset"], each["epoch"]) for each in attaches] == [(0, 3), (3, 3)]
    assert daemon.killed() == []


def test_reconnecting_gives_up_in_the_end(daemon):
    sb = forkd.Sandbox.connect("sb-1")
    process = sb.commands.start("x")
    sb._client.patience = 0.2
    daemon.stop()
    with pytest.raises(forkd.DaemonConnectionError):
        process.wait()


def test_a_gap_is_raised_or_flagged(daemon, sb):
    daemon.talks += [says(b"a", {"type": "gap", "from": 1, "to": 8}), says(b"b", EXIT)]
    process, seen = sb.commands.start("x"), []
    with pytest.raises(forkd.GapError, match="7 bytes"):
        seen.extend(chunk.data for chunk in process)
    result = process.wait()
    assert (seen, result.stdout, result.truncated) == ([b"a"], "b", True)


@pytest.mark.parametrize("error", [forkd.RolledBackError, forkd.NotFoundError])
def test_an_error_in_the_stream_is_raised_and_not_retried(daemon, sb, error):
    code = "rolled_back" if error is forkd.RolledBackError else "not_found"
    daemon.talks.append(says(b"a", {"type": "error", "error": "why", "code": code}))
    with pytest.raises(error, match="why"):
        sb.commands.start("x").wait()


def test_a_refused_websocket_has_the_daemons_error(daemon, sb):
    process = sb.commands.start("x")
    daemon.script.append(failure(401, "unauthorized", "bad token"))
    with pytest.raises(forkd.UnauthorizedError, match="bad token"):
        process.wait()
    assert daemon.requests[-1].headers["Authorization"] == "Bearer from-the-variable"


def test_what_is_kept_is_bounded_and_all_is_acknowledged(daemon, sb):
    def in_step(websocket):
        websocket.attach()
        for _ in range(17):
            websocket.output(bytes(MIB))
            assert websocket.receive() == {"type": "ack", "offset": websocket.offset}
        websocket.output(b"kept", 1)
        websocket.send(EXIT)

    daemon.talks.append(in_step)
    sizes = []
    result = sb.commands.run("x", on_stdout=lambda text: sizes.append(len(text)))
    assert (sum(sizes), len(result.stdout)) == (17 * MIB, 16 * MIB)
    assert (result.stderr, result.truncated) == ("kept", True)


def test_leaving_a_loop_or_timing_out_kills_nothing_and_loses_nothing(daemon, sb):
    daemon.talks += [says(b"a", b"unread"), says()]
    process = sb.commands.start("x")
    for chunk in process:
        assert chunk.data == b"a"
        break
    with pytest.raises(forkd.WaitTimeoutError):
        process.wait(0.1)
    daemon.talks[:] = [says(b"unread", EXIT)]
    daemon.script.append((200, process_record(running=False)))
    assert (process.wait(0).stdout, daemon.killed()) == ("unread", [])


@pytest.mark.parametrize("wait", [lambda process: process.wait(), lambda process: [*iter(process)]])
def test_ctrl_c_kills_the_process(daemon, sb, wait):
    daemon.talks.append(says(press_ctrl_c))
    process = sb.commands.start("x")
    with pytest.raises(KeyboardInterrupt):
        wait(process)
    assert daemon.requests[-1].path == "/v1/sandboxes/sb-1/processes/p-1?epoch=3"
    assert daemon.killed() == ["p-1"]


def test_ctrl_c_kills_a_process_whose_start_is_not_yet_answered(daemon, sb):
    daemon.script.append(lambda request: press_ctrl_c() or daemon.usual_answer(request))
    daemon.talks.append(says())
    with pytest.raises(KeyboardInterrupt):
        sb.commands.run("x", on_stdout=print)
    assert set(daemon.killed()) == {"p-1"}


def test_a_failed_callback_ends_the_command_that_run_started(daemon, sb):
    daemon.talks.append(says(b"a"))
    with pytest.raises(ValueError, match="invalid literal"):
        sb.commands.run("x", on_stdout=int)
    assert daemon.killed() == ["p-1"]


def test_input_that_may_have_arrived_is_repeated_with_its_offset(daemon, sb):
    process = sb.commands.start("x")
    daemon.script += [(200, {"offset": 2}), HANG_UP, (200, {"offset": 3})]
    process.send("é")
    process.send(b"c")
    bodies = [request.body for request in daemon.requests[-3:]]
    sent = [(b64decode(body["data"]), body.get("offset")) for body in bodies]
    assert sent == [("é".encode(), None), (b"c", None), (b"c", 2)]

    daemon.script += [(200, {"offset": 3, "closed": True})] * 2
    with pytest.raises(BrokenPipeError):
        process.send("lost")
    process.close_stdin()


def test_signals_go_by_name(daemon, sb):
    process = sb.commands.start("x", pty=(100, 30))
    assert daemon.requests[-1].body["pty"] == {"cols": 100, "rows": 30}
    for which in (signal.SIGUSR1, "sigint", 9):
        process.signal(which)
    assert [request.body["signal"] for request in daemon.requests[-3:]] == ["USR1", "INT", 9]
    with pytest.raises(forkd.UsageError, match="pty"):
        sb.commands.start("x", pty="yes")


def test_code_streams_its_displays(daemon, sb):
    line = json.dumps({"image/png": b64encode(b"PNG").decode(), "text/plain": "a chart"}).encode()
    messages = [
        b"hi",
        (5, line[:9]),
        (5, line[9:] + b"\n"),
        (2, b"42"),
        EXIT | {"has_result": True},
    ]
    daemon.talks += [says(*messages)] * 2
    shown = []
    reply = sb.run_code("x", on_output=shown.append)
    assert (reply.stdout, reply.result, reply.error, reply.outputs) == ("hi", "42", None, shown)
    assert [(each.png, each.text, each.html) for each in shown] == [(b"PNG", "a chart", None)]

    running = sb.start_code("x")
    assert [(chunk.text, chunk.output) for chunk in running] == [("hi", None), ("a chart", *shown)]
    assert (running.wait().result, running.wait().outputs) == ("42", [])


@pytest.mark.parametrize("line", [b"{", b"[]", b"[" * 100_000], ids=["cut", "list", "deep"])
def test_a_damaged_display_is_flagged(daemon, sb, line):
    daemon.talks.append(says((5, line + b"\n{}\n"), EXIT))
    reply = sb.start_code("x").wait()
    assert (reply.outputs, reply.truncated) == ([{}], True)


def test_a_group_streams_all_at_once_and_a_failure_hides_nothing(api, daemon):
    everyone = threading.Barrier(3, timeout=PATIENCE_SECS)

    def talk(websocket):
        child = websocket.path.split("/")[3]
        gone = {"type": "error", "error": "gone", "code": "not_found"}
        says(everyone.wait, child.encode(), gone if child == "sb-1" else EXIT)(websocket)

    with api.Sandbox.spawn(3) as children:
        daemon.talks += [talk] * 3
        items = [(child.id, item) for child, item in children.start("x")]
        texts = sorted((child, item.text) for child, item in items if hasattr(item, "text"))
        assert texts == [(child.id, child.id) for child in children]
        [(child, error)] = [pair for pair in items if isinstance(pair[1], Exception)]
        assert (child, type(error)) == ("sb-1", forkd.NotFoundError)

        daemon.talks += [talk] * 3
        called = []
        first, failed, last = children.run("x", on_stdout=lambda c, t: called.append((c.id, t)))
        assert (first.stdout, type(failed), last.stdout) == ("sb-0", forkd.NotFoundError, "sb-2")
        assert sorted(called) == texts


@pytest.mark.parametrize(
    "wait",
    [
        lambda children: children.run("x", on_stdout=print),
        lambda children: children.start("x").wait(),
        lambda children: [*iter(children.start("x"))],
    ],
)
def test_ctrl_c_kills_the_processes_of_a_group(api, daemon, wait):
    everyone = threading.Barrier(3, press_ctrl_c, PATIENCE_SECS)
    children = api.Sandbox.spawn(3, keep=True)
    daemon.talks += [says(everyone.wait)] * 3
    with pytest.raises(KeyboardInterrupt):
        wait(children)
    deletes = {request.path for request in daemon.requests if request.method == "DELETE"}
    assert deletes == {f"/v1/sandboxes/sb-{n}/processes/p-1?epoch=3" for n in range(3)}


def test_ctrl_c_hangs_up_the_calls_of_a_group(api, daemon):
    everyone, hung_up = threading.Barrier(3, press_ctrl_c, PATIENCE_SECS), []

    def await_the_hang_up(request):
        everyone.wait()
        hung_up.append(request.socket.recv(1))
        return HANG_UP

    children = api.Sandbox.spawn(3, keep=True)
    daemon.script += [await_the_hang_up] * 3
    with pytest.raises(KeyboardInterrupt):
        children.eval("x")
    eventually(lambda: hung_up == [b""] * 3)


def test_events_can_be_closed_while_another_thread_waits(api, daemon):
    def talk(websocket):
        websocket.send({"type": "ready"})
        websocket.send({"type": "sandbox.removed", "id": "sb-1"})
        websocket.linger()

    daemon.talks += [talk] * 2
    seen = []
    with api.Sandbox.events() as events:
        reader = threading.Thread(target=lambda: seen.extend(iter(events)))
        reader.start()
        eventually(lambda: seen)
    reader.join()
    assert seen == [forkd.Event(type="sandbox.removed", id="sb-1")]

    impatient = api.Sandbox.events(timeout=0.5)
    for error in (forkd.WaitTimeoutError, forkd.GapError):
        with pytest.raises(error):
            [*iter(impatient)]
