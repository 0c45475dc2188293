import hashlib
import os
import signal
import threading
from urllib.request import urlopen

import pytest

import forkd
from support import both_clients, eventually, press_ctrl_c

MIB = 1 << 20
ALL_BYTES = bytes(range(256))


def is_running(guest, program):
    """`program` is an argument that no other process has."""
    search = f"grep -qs '{program[:-1]}[{program[-1]}]' /proc/[0-9]*/cmdline"
    return guest.commands.run(["sh", "-c", search]).exit_code == 0


def read_until(process, ending):
    text = ""
    for chunk in process:
        text += chunk.text
        if ending in text:
            return text
    raise AssertionError(f"{ending!r} never came, but only {text!r}")


@both_clients
def test_output_arrives_as_it_is_written_and_split_characters_are_whole(guest):
    with guest.commands.start(
        r"printf 'a\342\202'; read; printf '\254' ; echo -n b >&2"
    ) as process:
        assert (read_until(process, "a"), process.info().running) == ("a", True)
        assert process.id in [each.id for each in guest.commands.list() if each.pid == process.pid]
        process.send("\n")
        assert {chunk.stream: chunk.text for chunk in process} == {"stdout": "€", "stderr": "b"}
    again = guest.commands.attach(process.id).wait()
    assert (again.stdout, again.stderr, again.exit_code) == ("a€", "b", 0)


@pytest.mark.parametrize("on_stdout", [None, len], ids=["buffered", "streamed"])
def test_run_gives_the_same_either_way(guest, on_stdout):
    def run(command, **options):
        return guest.commands.run(command, on_stdout=on_stdout, **options)

    assert run(["cat"], stdin=ALL_BYTES).stdout_bytes == ALL_BYTES
    assert run(["cat"]).stdout == ""
    result = run("echo $A $B $PWD $USER; exit 3", env={"B": "call"}, cwd="/tmp", user="user")
    assert (result.stdout, result.exit_code) == ("spawn call /tmp user\n", 3)
    missing = run(["no-such-program"])
    assert (missing.exit_code, "no-such-program" in missing.stderr) == (127, True)

    assert run("sleep 7001 & echo left").stdout == "left\n"
    assert is_running(guest, "7001")


def test_a_timeout_keeps_the_output_and_leaves_no_survivor(guest):
    command = "trap '' TERM; setsid sleep 7002 & echo early; wait"
    late = guest.commands.run(command, timeout=2, on_stderr=print)
    assert (late.stdout, late.timed_out, late.exit_code) == ("early\n", True, 124)
    assert not is_running(guest, "7002")


@both_clients
def test_much_input(guest):
    data = os.urandom(5 * MIB)
    assert guest.commands.run(["true"], stdin=bytes(8 * MIB)).exit_code == 0

    echo = guest.commands.start(["cat"])
    echo.send(data)  # more than it can write while nobody reads
    echo.close_stdin()
    result = echo.wait()
    assert (result.stdout_bytes == data, result.truncated) == (True, False)
    with pytest.raises(forkd.StdinClosedError):
        echo.send("late")


@pytest.mark.slow
def test_much_output_is_exact_or_flagged(guest):
    data = os.urandom(10 * MIB)
    both = guest.commands.run("tee /dev/stderr", stdin=data)
    assert (both.stdout_bytes == both.stderr_bytes == data, both.truncated) == (True, False)

    digest = hashlib.sha256()
    cut = guest.commands.run("yes | head -c 17M", on_stdout=lambda t: digest.update(t.encode()))
    assert (len(cut.stdout), cut.truncated) == (16 * MIB, True)
    assert digest.digest() == hashlib.sha256(b"y\n" * (17 * MIB // 2)).digest()


def test_signals_and_kills(guest):
    process = guest.commands.start("trap 'echo caught' USR1; echo set; while :; do sleep 0.1; done")
    read_until(process, "set")
    process.signal(signal.SIGUSR1)
    read_until(process, "caught")
    with pytest.raises(forkd.WaitTimeoutError):
        process.wait(0.1)
    with pytest.raises(forkd.InvalidRequestError, match="NOPE"):
        process.signal("NOPE")
    process.kill()
    assert process.wait().exit_code == process.info().exit_code == -9


def test_a_terminal(guest):
    shell = guest.commands.start(["sh"], pty=(100, 30))
    shell.send("stty size\n")
    read_until(shell, "30 100")
    shell.resize(50, 10)
    shell.send("stty size; exit 4\n")
    result = shell.wait()
    assert ("10 50" in result.stdout, result.exit_code) == (True, 4)


def test_code_streams_prints_and_displays(guest):
    code = """
class Card:
    def _repr_html_(self): return "<b>card</b>"
    def _repr_png_(self): return b"\\x89PNG"
print("hello"); display(Card()); 6 * 7
"""
    printed, shown = [], []
    streamed = guest.run_code(code, on_stdout=printed.append, on_output=shown.append)
    assert ("".join(printed), shown) == ("hello\n", streamed.outputs)
    for reply in (streamed, guest.run_code(code)):
        [card] = reply.outputs
        assert (reply.result, card.html, card.png) == ("42", "<b>card</b>", b"\x89PNG")

    running = guest.start_code("kept = 1; print('looping')\nwhile True: pass")
    read_until(running, "looping")
    running.kill()
    assert (running.wait().error, guest.eval("kept")) == ("KeyboardInterrupt", "1")
    failed = guest.start_code("1 / 0").wait()
    assert failed.error == guest.run_code("1 / 0").error == failed.traceback.splitlines()[-1]
    assert guest.start_code("while True: pass", 0.2).wait().error.startswith("TimeoutError")


@pytest.mark.parametrize(
    ("api", "on_stdout"), [("sync", None), ("sync", len), ("async", None)], indirect=["api"]
)
def test_ctrl_c_stops_a_command_and_an_eval(guest, shared, on_stdout):
    watcher = forkd.Sandbox.connect(shared[0], **shared[1])

    def interrupt(call, has_begun):
        presser = threading.Thread(target=lambda: eventually(has_begun) and press_ctrl_c())
        presser.start()
        with pytest.raises(KeyboardInterrupt):
            call(timeout=0, on_stdout=on_stdout)
        presser.join()

    interrupt(
        lambda **options: guest.commands.run(["sleep", "7003"], **options),
        lambda: is_running(watcher, "7003"),
    )
    eventually(lambda: not is_running(guest, "7003"))

    mark = f"/tmp/{os.urandom(4).hex()}"
    code = f"mark = {mark!r}; open(mark, 'w').close()\nwhile True: pass"
    interrupt(lambda **options: guest.run_code(code, **options), lambda: watcher.files.exists(mark))
    assert guest.eval("mark") == repr(mark)


def test_a_published_port(guest):
    serve = """
import socket, threading
listener = socket.create_server(("127.0.0.1", 0))
def answer():
    with listener, listener.accept()[0] as connection:
        connection.recv(9999)
        connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nfrom the guest")
threading.Thread(target=answer).start()
listener.getsockname()[1]
"""
    port = guest.ports.publish(int(guest.eval(serve)))
    assert guest.ports.list() == [port] == [guest.ports.publish(port.port)]
    with urlopen(f"http://{port.host_addr}") as reply:
        assert reply.read() == b"from the guest"
    guest.ports.unpublish(port)
    assert guest.ports.list() == []
