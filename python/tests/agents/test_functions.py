import asyncio
import dataclasses
import enum
import functools
import json
import os
import pty
import subprocess
import sys
import termios
import threading
import xml.dom.minidom
from pathlib import Path

import pytest

from forkd import AsyncSandbox, EvalError, EvalResult, Output, Sandbox, TransferError
from forkd._functions import Parcel
from forkd._guest_calls import RAISED
from support import ROOT, run_python

FACTOR = 3
LOCK = threading.Lock()


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int
    colour: Colour = Colour.RED

    def scaled(self):
        return score(self.x)


class RefusedError(ValueError):
    def __init__(self, why, *, code):
        super().__init__(why)
        self.code = code


def score(n: threading.Thread, scale=1, *, offset=FACTOR):
    return n * scale * FACTOR + offset


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def doubling(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


@doubling
def text():
    return """a
  b"""


def refuse():
    raise RefusedError("no", code=7)


async def later(value):
    return await asyncio.sleep(0, value)


def visit(item):
    seen = Path("/tmp/seen")
    before = seen.exists()
    seen.touch()
    while item == "endless":
        pass
    if item == "crash":
        os._exit(1)
    return 12 // item, before, loaded  # noqa: F821


@pytest.fixture(scope="module")
def sb(module_daemon):
    with Sandbox(timeout=120) as sandbox:
        yield sandbox


def test_a_function_goes_with_what_it_refers_to(sb):
    def even(n):
        return n == 0 or odd(n - 1)

    def odd(n):
        assert n >= 0
        return n != 0 and even(n - 1)

    up, down = lambda x: x + 1, lambda x: x - 1
    for function, *args in [
        (score, 2),
        (even, 10),
        (up, 1),
        (down, 1),
        (text,),
        (fibonacci, 60),
        (Point(2).scaled,),
        (lambda point: (point.colour.name, isinstance(point, Point)), Point(1)),
        (functools.partial(score, scale=5), 1),
        (json.dumps, [1]),
        (lambda: xml.dom.minidom.parseString("<a/>").documentElement.tagName,),
        (lambda apply, path: apply(path.name), str.upper, Path("/a/b")),
    ]:
        assert sb.call(function, *args) == function(*args)
    assert sb.call(score, 3, scale=2) == 21
    assert sb.call(later, b"1") == b"1"
    assert sb.call(lambda: sys.version_info[:2]) != sys.version_info[:2]
    assert (sb.value("[n for n in dir() if n[0] != '_']")) == ["forkd", "np", "numpy"]
    assert "score(…)" in [step.text for step in sb.history()]


def test_its_exception_is_raised_with_the_guests_traceback(sb):
    with pytest.raises(RefusedError, match=r"^no$") as caught:
        sb.call(refuse)
    assert caught.value.code == 7
    shown = str(caught.value.__cause__)
    line = refuse.__code__.co_firstlineno + 1
    assert f'last):\n  File "{__file__}", line {line}, in refuse\n    raise Refused' in shown
    with pytest.raises(FileNotFoundError) as missing:
        sb.call(open, "/none")
    assert missing.value.filename == "/none"
    with pytest.raises(ValueError, match="JSONDecodeError: Expecting value"):
        sb.call(json.loads, "")
    with pytest.raises(EvalError, match="SystemExit"):
        sb.call(sys.exit, 1)


def test_what_cannot_be_sent_is_named(sb):
    with pytest.raises(TransferError, match=r"cannot send LOCK, which <lambda> uses: .*lock"):
        sb.call(lambda: LOCK.locked())
    with pytest.raises(TransferError, match="the arguments of score"):
        sb.call(score, LOCK)
    with pytest.raises(ImportError, match="cannot send pytest: the guest lacks it"):
        sb.call(lambda: pytest.approx)
    with pytest.raises(TransferError, match="a Point is not data"):
        sb.call(Point, 1)
    with pytest.raises(TypeError, match="no source, and its bytecode is for cpython-312"):
        sb.call(eval("lambda: 1"))


@pytest.mark.parametrize(
    "name", ["exec", "SystemExit", "KeyboardInterrupt", "os.system", 0, 9, None]
)
def test_a_guest_chooses_no_other_class(name):
    described = Output({RAISED: json.dumps([name, ["1 / 0"], {}])})
    with pytest.raises(EvalError):
        Parcel(score).result(EvalResult(error="Lie", outputs=[described], exit_code=1))


def test_each_item_has_a_fresh_fork(sb, controller):
    sb.eval("loaded = 'warm'")
    results = sb.fork_map(visit, [1, 0, LOCK, "endless", "crash", 4], concurrency=2, timeout=10)
    assert (results[0], results[-1]) == ((12, False, "warm"), (3, False, "warm"))
    assert [type(each) for each in results[1:-1]] == [
        ZeroDivisionError,
        TransferError,
        EvalError,
        EvalError,
    ]
    assert results[3].result.timed_out
    assert sb.fork_map(visit, []) == []
    assert not sb.files.exists("/tmp/seen")
    assert [each["id"] for each in controller.list_sandboxes()] == [sb.id]


def test_the_async_twins(sb, controller):
    async def main():
        twin = await AsyncSandbox.connect(sb.id)
        return await twin.call(score, 1), await twin.fork_map(later, [1, 2]), await twin.value("2,")

    assert asyncio.run(main()) == (6, [1, 2], (2,))


def test_a_progress_bar_is_for_a_terminal_only(sb, controller):
    program = f"import forkd; forkd.Sandbox.connect({sb.id!r}).fork_map(abs, [1, 2])"
    assert run_python("-c", program).stderr == ""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, "-c", program], stderr=theirs, env=env, check=True)
    assert b"2/2" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
