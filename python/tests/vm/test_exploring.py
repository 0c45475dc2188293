import asyncio
import signal
import subprocess
import sys
import threading

import pytest

from forkd import (
    AsyncSandbox,
    Change,
    ConflictError,
    EvalError,
    InvalidRequestError,
    Sandbox,
    Snapshot,
    UsageError,
)
from support import ROOT, eventually, run

pytestmark = pytest.mark.usefixtures("daemon")


def test_the_sandbox_becomes_the_first_of_the_best():
    def attempt(child, code):
        return eval(child.eval(f"tried.append({code!r}); print('trying'); {code}") or "None")

    with Sandbox() as sb:
        sb.eval("tried = []")
        result = sb.explore(["1 / 0", "None", "2.0", "2", "'two'"], attempt, concurrency=2)
        assert [each.score for each in result.attempts] == [None, None, 2, 2, None]
        assert [type(each.error) for each in result.attempts[::4]] == [EvalError, UsageError]
        assert result.attempts[0].output.startswith("trying\nTraceback")
        assert result.winner is result.attempts[2]
        assert sb.eval("tried") == "['2.0']"


def test_nothing_changes_if_all_fail_or_are_stopped():
    with Sandbox() as sb:
        late = sb.explore([600], lambda child, n: child.commands.run(f"sleep {n}", 0), timeout=1)
        assert (late.winner, late.attempts[0].outcome) == (None, "timed_out")
        begun = threading.Barrier(2)

        def attempt(child, seconds):
            begun.wait()
            return child.commands.run(f"sleep {seconds}", 0).exit_code

        early = sb.explore([600, 0], attempt, good_enough=0, adopt=False)
        assert [each.outcome for each in early.attempts] == ["stopped", "scored"]
        assert sb.explore([], attempt).attempts == []
        assert sb.info().epoch == 0


def test_exploring_and_undoing_with_asyncio():
    async def attempt(child, seconds):
        await child.eval(f"import time; time.sleep({seconds}); slept = {seconds}", 0)
        return 1

    async def main():
        async with AsyncSandbox(checkpoints=True) as sb:
            result = await sb.explore([600, 0], attempt, good_enough=lambda score: score > 0)
            assert (result.winner.index, await sb.eval("slept")) == (1, "0")
            adoption, _ = await sb.history()
            await sb.undo(before=adoption)
            assert await sb.eval("'slept' in dir()") == "False"
            with pytest.raises(ConflictError, match="has 1 to undo"):
                await sb.undo(2)
            with pytest.raises(InvalidRequestError, match="checkpoints"):
                await sb.update(checkpoints=-1)

    asyncio.run(main())


def test_no_child_outlives_a_caller_that_is_killed(daemon):
    program = """
import sys, forkd
def attempt(child, _):
    child.commands.run("sleep 600", 0, on_stdout=print)
forkd.Sandbox.connect(sys.argv[1]).explore([1, 2], attempt, lease_secs=2)
"""
    with Sandbox() as sb:
        with subprocess.Popen(
            [sys.executable, "-c", program, sb.id], cwd=ROOT / "python"
        ) as caller:
            eventually(lambda: len(daemon.list_sandboxes()) == 3)
            caller.send_signal(signal.SIGKILL)
        eventually(lambda: len(daemon.list_sandboxes()) == 1)


def test_a_conflict_is_an_error_that_lists_the_files():
    with Sandbox() as sb:
        sb.files.write("/srv/a", "old\n")
        with sb.fork(1) as [child]:
            child.commands.run("echo child >/srv/a; echo new >/srv/b")
            sb.files.write("/srv/a", "parent\n")
            assert [each.path for each in child.diff("/srv", against=sb, exclude="b")] == ["/srv/a"]
            with pytest.raises(ConflictError, match="nothing was merged") as refusal:
                sb.merge(child, "/srv")
            assert refusal.value.conflicts == {"/srv/a": "both sides changed it at line 1"}
            assert sb.merge(child, "/srv", exclude=["a"]) == [Change(path="/srv/b", change="added")]


def test_an_exploration_within_an_attempt_releases_nothing_by_itself():
    def inner(child, word):
        child.eval(f"forkd.outbox.message({word!r})")
        return len(word)

    def outer(child, words):
        result = child.explore(words, inner)
        assert result.outbox == []
        return result.winner.score

    with Sandbox() as sb:
        result = sb.explore([["a", "bb"], ["ccc"]], outer)
        assert [(item.message, item.outcome) for item in result.outbox] == [("ccc", "sent")]
        assert (sb.outbox.list(), sb.outbox.release()) == (result.outbox, [])
        assert sb.outbox.resend(result.outbox[0]).attempts == 2


def test_attempts_test_the_patched_code_of_an_editable_install(tmp_path):
    (tmp_path / "calc.py").write_text("ANSWER = 1\n")
    identity = "-c user.name=a -c user.email=a@example.com"
    run("sh", "-ec", f"git init -q; git add -A; git {identity} commit -qm a", cwd=tmp_path)
    image = Snapshot.build(
        "testbed",
        from_="python",
        workdir="/testbed",
        copy={tmp_path / "calc.py": "."},
        run='pwd >"$(python3 -c "import site; print(site.getsitepackages()[0])")/calc.pth"',
    )
    patch = "echo 'ANSWER = 42' >calc.py"
    test = "cd /; python3 -c 'import calc; assert calc.ANSWER == 42'"
    with Sandbox(image, timeout=0) as sb:
        result = sb.explore_repo(tmp_path, [patch], lambda c, _: not c.commands.run(test).exit_code)
        assert result.attempts[0].score == 1, result.attempts
        changed = run("git", "diff", "--name-only", "HEAD", result.winner.branch, cwd=tmp_path)
        assert changed.stdout == "calc.py\n"
        assert sb.explore_repo(tmp_path, ["pwd"], path="/srv/b").winner.output == "/srv/b\n"
        explore = ["forkd", "explore", sb.id, "--repo", tmp_path, "-c", patch]
        assert "won" in run(*explore, "--check", test).stdout


def test_a_fork_from_a_step_inherits_the_settings():
    with Sandbox(checkpoints=True, network={"allow": []}, ttl_secs=3600) as sb:
        sb.eval("x = 1")
        sb.eval("x = 2")
        with sb.fork(at=sb.history()[1]) as [child]:
            info = child.info()
            assert (child.eval("x"), info.forked_from, info.network["allow"]) == ("1", sb.id, [])
            assert info.expires_at_unix
