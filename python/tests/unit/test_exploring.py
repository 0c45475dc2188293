import math
import zlib
from base64 import b64encode

import pytest

import forkd
from forkd import Sandbox, _git
from mock_websocket import says
from support import run


class ArrayScalar:
    """What numpy and torch give for a comparison."""

    shape = ()

    def item(self):
        return False

    def __float__(self):
        return 0.0


@pytest.fixture
def sb(daemon):
    usual = daemon.usual_answer
    daemon.usual_answer = lambda r: (200, []) if "outbox" in r.path else usual(r)
    return Sandbox.connect("sb-source")


def adoptions(daemon):
    return [each.body["from"] for each in daemon.requests if each.path.endswith("/adopt")]


@pytest.mark.parametrize(
    "failing", [False, None, ArrayScalar(), (False, 1), math.nan, math.inf, -math.inf, (1, 2, 3)]
)
def test_a_failure_never_wins(sb, daemon, failing):
    result = sb.explore([failing] * 2, lambda _, returned: returned)
    assert (result.winner, adoptions(daemon)) == (None, [])
    assert [(each.outcome, each.score) for each in result.attempts] == [("failed", None)] * 2


def test_a_value_is_kept_beside_its_score(sb, daemon):
    result = sb.explore([(False, "why"), 0, (True, {"a": 1}), (-1, [])], lambda _, each: each)
    kept = [(each.score, each.value) for each in result.attempts]
    assert kept == [(None, "why"), (0, None), (1, {"a": 1}), (-1, [])]
    assert (result.winner.index, adoptions(daemon)) == (2, ["sb-2"])


@pytest.mark.parametrize(
    "call",
    [
        lambda child: child.commands.run("x"),
        lambda child: child.eval("x"),
        lambda child: child.run_code("x", on_stdout=len),
    ],
)
def test_an_attempt_that_times_out_keeps_its_output(api, daemon, call):
    def answer(request):
        if request.path.endswith(("/exec", "/eval")):
            request.socket.recv(1)  # a buffered call says nothing before its end
        return usual(request)

    usual, daemon.usual_answer = daemon.usual_answer, answer
    sb = api.Sandbox.connect("sb-source")
    for timeout in (0.2, 2, 10):  # a slow host may not get to read in time
        daemon.talks[:] = [says(b"so ", (1, b"far"))]
        [late] = sb.explore([1], lambda child, _: call(child), timeout=timeout).attempts
        if late.output == "so far":
            break
    assert (late.outcome, late.output) == ("timed_out", "so far")


@pytest.mark.parametrize(
    ("head", "cause"), [(b"a" * 40, "exceeds maximum allowed size"), (b"HEAD", "named no commit")]
)
def test_what_a_guest_sends_back_is_checked(sb, daemon, tmp_path, monkeypatch, head, cause):
    script = _git.script
    monkeypatch.setattr(_git, "script", lambda name: script(name).replace(str(1 << 30), "1000"))
    # The header of a pack with one blob, which is far more than a pipe holds.
    pack = b"PACK\0\0\0\2\0\0\0\1\xb0\x80\x80\x04" + zlib.compress(bytes(1 << 20), 0)
    run("git", "init", "-q", tmp_path)
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    run("git", *identity, "commit", "--allow-empty", "-m", "first", cwd=tmp_path)
    usual = daemon.usual_answer

    def answer(request):
        if request.path.endswith("/exec"):
            return 200, {"stdout": b64encode(head).decode(), "stderr": "", "exit_code": 0}
        is_read = request.method == "GET" and "/files?" in request.path
        return (200, pack) if is_read else usual(request)

    daemon.usual_answer = answer
    daemon.talks.append(says({"type": "exit", "exit_code": 0}))
    [attempt] = sb.explore_repo(tmp_path, ["true"]).attempts
    assert (type(attempt.error), attempt.branch) == (forkd.ArchiveError, None)
    assert cause in str(attempt.error)


def test_a_fork_can_start_before_a_step(api, daemon):
    sb = api.Sandbox.connect("sb-source")
    sb.fork(2, at=3)
    sb.fork()
    assert [each.body.get("at") for each in daemon.requests[1:]] == [3, None]
