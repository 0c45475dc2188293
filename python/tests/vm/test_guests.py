import hashlib

import pytest

import forkd
from forkd import Controller, EvalError, Sandbox
from support import eventually, run, run_python

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.fixture
def sb(daemon):
    with Sandbox(env={"A": "spawn", "B": "spawn"}) as sandbox:
        yield sandbox


def test_first_use_starts_the_daemon_and_makes_the_parent(first_use):
    _, script = first_use
    assert script.stdout == "42\n"
    assert "started a daemon" in script.stderr
    assert "snapshot python" in script.stderr


def test_commands(sb):
    result = sb.commands.run(
        "[[ -n $BASH ]] && echo $A $B $PWD $(id -un); echo é >&2; exit 3",
        env={"B": "call"},
        cwd="/tmp",
        user="user",
    )
    assert (result.stdout, result.stderr, result.exit_code) == ("spawn call /tmp user\n", "é\n", 3)
    assert sb.commands.run(["echo", "$A; x"]).stdout == "$A; x\n"
    data = bytes(range(256))
    assert hashlib.sha256(data).hexdigest() in sb.commands.run(["sha256sum"], stdin=data).stdout

    late = sb.commands.run("echo early; sleep 600", timeout=3)
    assert (late.stdout, late.timed_out, late.exit_code) == ("early\n", True, 124)
    with pytest.raises(forkd.CommandError, match="exited with 126"):
        sb.commands.run(["/etc/passwd"], check=True)


def test_eval(sb):
    assert sb.eval("word = 'kept'") is None
    with pytest.raises(EvalError, match=r"^forkd eval: TimeoutError"):
        sb.eval("while True: pass", timeout=0.5)
    reply = sb.run_code("print(word); int(word)")
    assert (reply.stdout, reply.result) == ("kept\n", None)
    assert "ValueError" in reply.traceback


def test_a_value_is_whole_or_an_error(sb):
    with pytest.raises(EvalError, match="over the limit"):
        sb.eval("'x' * (17 << 20)", 0)
    assert sb.history()[-1].outcome == "failed"


def test_children_are_separate_and_a_dead_one_hides_no_other():
    with Sandbox.spawn(3) as children:
        children[1].kill()
        first, dead, last = children.eval("np.random.rand()")
    assert isinstance(dead, forkd.NotFoundError)
    assert float(first) != float(last)


def test_only_a_kept_sandbox_outlives_its_script():
    program = "import forkd; forkd.Sandbox(); forkd.Sandbox(keep=True, labels={'k': 'a b&c'})"
    run_python("-c", program)
    [kept] = Sandbox.list()
    assert [found.id for found in Sandbox.list(labels={"k": "a b&c"})] == [kept.id]
    assert kept.info().labels == {"k": "a b&c"}
    kept.kill()


def test_a_sandbox_carries_on_after_its_daemon_was_stopped(sb):
    sb.eval("x = 5")
    run("forkd", "stop")
    assert sb.eval("x") == "5"


def test_a_policy_and_secrets_are_passed_on_and_shown():
    secrets = {"KEY": {"value": "hidden", "hosts": ["api.test"]}}
    with Sandbox(network={"allow": []}) as sb:
        assert sb.info().network["allow"] == []
        sb.commands.run("getent hosts denied.test")
        assert eventually(sb.denials)[0].name.startswith("denied.test")
        sb.update(network={"allow": ["api.test"]}, secrets=secrets)
        info = sb.info()
    assert (info.network["allow"], info.secrets) == (["api.test"], {"KEY": {"hosts": ["api.test"]}})


def test_refusals_name_their_cause(daemon):
    with pytest.raises(forkd.NotFoundError, match="nothing"):
        Sandbox("nothing")
    with pytest.raises(forkd.InvalidRequestError, match="lables"):
        Sandbox(lables={"a": "b"})
    with pytest.raises(forkd.InvalidRequestError, match="1000"):
        Sandbox.spawn(1001)
    with pytest.raises(forkd.UnauthorizedError, match="token"):
        Controller(daemon.base_url, "wrong").list_sandboxes()
    with pytest.raises(forkd.TooLargeError, match="request_bytes"):
        daemon.eval_code("sb-0", "#" * (17 << 20))


def test_a_named_loopback_daemon_gets_the_data_directories_token(daemon):
    assert [each["tag"] for each in Controller(daemon.base_url).list_snapshots()] == ["python"]
