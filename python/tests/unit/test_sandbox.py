import json
import re
from base64 import b64encode
from dataclasses import asdict
from pathlib import PurePosixPath

import pytest

import forkd
from forkd import CommandResult, EvalError, Sandbox, UnavailableError, UsageError
from mock_daemon import failure, sandbox_record
from support import ROOT, run_python


def test_spawn_sends_its_options_and_with_kills_once(daemon):
    with Sandbox("base", env={"A": "1"}, labels=None, reseed=False) as sb:
        assert (sb.id, sb.tag, sb.target, sb.timeout) == ("sb-0", "base", "sb-0:8888", 30)
    sb.kill()
    body = {"snapshot_tag": "base", "n": 1, "env": {"A": "1"}, "reseed": False, "lease_secs": 30}
    assert daemon.requests[0].body == body
    assert daemon.killed() == ["sb-0"]


def test_forkd_tag_is_the_default_tag(daemon):
    done = run_python("-c", "import forkd; print(forkd.Sandbox.create().tag)", FORKD_TAG="mine")
    assert done.stdout == "mine\n"


def test_kill_can_be_tried_again_and_accepts_a_sandbox_that_is_gone(daemon):
    sb = Sandbox()
    daemon.script += [failure(503, "unavailable"), failure(404, "not_found")]
    with pytest.raises(UnavailableError):
        sb.kill()
    sb.kill()
    assert daemon.killed() == ["sb-0", "sb-0"]


def test_only_an_explicit_kill_ends_a_connected_sandbox(daemon):
    with Sandbox.connect("sb-9") as sb:
        assert sb.info().isolation == "kvm"
    assert daemon.killed() == []
    sb.kill()
    assert daemon.killed() == ["sb-9"]


def test_a_target_is_driven_and_never_killed(daemon):
    with Sandbox(target="sb-9:8888", spawn=False) as sb:
        assert sb.eval("1") == "sb-9"
        sb.kill()
    assert [request.path for request in daemon.requests] == ["/v1/sandboxes/sb-9/eval"]


def test_list_filters_by_label(daemon):
    daemon.script.append((200, [sandbox_record("sb-4")]))
    assert [sb.id for sb in Sandbox.list(labels={"a": "x&y", "b": "é"})] == ["sb-4"]
    assert daemon.requests[0].path == "/v1/sandboxes?label=a%3Dx%26y&label=b%3D%C3%A9"


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: Sandbox(n=3), "Sandbox.spawn"),
        (lambda: Sandbox(target="10.42.0.2:8888", spawn=False), "guest_addr"),
        (lambda: Sandbox(target="sb-1:8888", spawn=False, cold=True), "cold"),
        (lambda: Sandbox(env={"A": object()}), "JSON"),
        (lambda: Sandbox(env={"A": "\udc80"}), "JSON"),
        (lambda: Sandbox(keep=True, lease_secs=5), "lease_secs"),
        (lambda: Sandbox.connect(".."), "not an id"),
        (lambda: Sandbox.connect(""), "not an id"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_sent(daemon, mistake, named):
    with pytest.raises(UsageError, match=named):
        mistake()
    assert daemon.requests == []


def test_a_string_command_gets_the_argv_that_go_gives_it(daemon):
    script = re.search(r"`(command -v bash.*)`", (ROOT / "core/guest/shell.go").read_text())[1]
    Sandbox.connect("sb-1", timeout=7).commands.run("echo 'a b'")
    args = ["/bin/sh", "-c", script, "sh", "echo 'a b'"]
    assert daemon.requests[-1].body == {"args": args, "timeout_secs": 7, "encoding": "base64"}


def test_a_list_is_argv_and_bytes_go_as_base64(daemon):
    sb = Sandbox.connect("sb-1")
    reply = {"stdout": b64encode(b"a\xff").decode(), "stderr": "", "exit_code": 3}
    daemon.script.append((200, reply))
    result = sb.commands.run(("cat",), 0, cwd=PurePosixPath("/srv"), user="user", stdin=b"\xff")
    assert result == CommandResult("a\ufffd", "", 3)
    assert (result.stdout_bytes, result.stderr_bytes) == (b"a\xff", b"")
    assert json.loads(json.dumps(asdict(result)))["exit_code"] == 3
    assert daemon.requests[-1].body == {
        "args": ["cat"],
        "timeout_secs": 0,
        "cwd": "/srv",
        "user": "user",
        "stdin": "/w==",
        "encoding": "base64",
    }


def test_eval_raises_what_run_code_returns(daemon):
    sb = Sandbox.connect("sb-1")
    daemon.script += [(200, {"error": "KeyError: 1", "stdout": "so far", "exit_code": 1})] * 2
    with pytest.raises(RuntimeError, match=r"^forkd eval: KeyError: 1$") as raised:
        sb.eval("{}[1]")
    assert isinstance(raised.value, EvalError)
    assert raised.value.result == sb.run_code("{}[1]")
    assert raised.value.result.stdout == "so far"


def test_exit_kills_what_was_left_and_not_kept(daemon):
    program = """
import os, sys, forkd
forkd.Sandbox()
forkd.Sandbox(keep=True)
forkd.Sandbox.spawn(2)[0].kill()
forkd.Sandbox.connect("sb-other")
forkd.Controller().spawn_sandboxes("python")
if os.fork() == 0:
    sys.exit()
os.wait()
"""
    run_python("-c", program)
    assert daemon.killed() == ["sb-0", "sb-2", "sb-3"]


def test_the_version_is_the_go_constant():
    assert f'"{forkd.__version__}"' in (ROOT / "core/base/version/version.go").read_text()


def test_forks_take_the_timeout_and_end_with_their_block(daemon):
    with Sandbox.connect("sb-source", timeout=7).fork(2, ttl_secs=0, labels=None) as children:
        assert daemon.requests[-1].body == {"n": 2, "ttl_secs": 0, "lease_secs": 30}
        assert [child.timeout for child in children] == [7, 7]
    assert daemon.killed() == ["sb-0", "sb-1"]


@pytest.mark.parametrize(
    ("call", "route", "body"),
    [
        (lambda sb: sb.branch(), "POST /branch", {}),
        (lambda sb: sb.branch("t", wait=False), "POST /branch", {"tag": "t", "wait": False}),
        (lambda sb: sb.rollback("t"), "POST /rollback", {"tag": "t"}),
        (lambda sb: sb.pause(), "POST /pause", None),
        (lambda sb: sb.resume(), "POST /resume", None),
        (lambda sb: sb.restart(), "POST /restart", None),
        (lambda sb: sb.update(ttl_secs=0, labels={}), "PATCH ", {"ttl_secs": 0, "labels": {}}),
        (lambda sb: sb.update(network={"allow": []}), "PATCH ", {"network": {"allow": []}}),
        (lambda sb: sb.update(secrets={}), "PATCH ", {"secrets": {}}),
        (lambda sb: sb.keep(), "PATCH ", {"lease_secs": 0}),
        (lambda sb: sb.ports.unpublish(80), "DELETE /ports/80", None),
    ],
)
def test_each_change_calls_its_route(api, daemon, call, route, body):
    call(api.Sandbox.connect("sb-1"))
    request = daemon.requests[-1]
    path = request.path.removeprefix("/v1/sandboxes/sb-1")
    assert (f"{request.method} {path}", request.body) == (route, body)


def test_what_a_boot_could_not_do_is_a_warning(api, daemon):
    behind = sandbox_record("sb-1") | {"warning": "its disk may be behind"}
    daemon.script += [(201, [behind]), (200, behind)]
    with pytest.warns(UserWarning, match="sb-1: its disk may be behind"):
        sandbox = api.Sandbox.create(cold=True)
    with pytest.warns(UserWarning, match="may be behind"):
        sandbox.restart()
