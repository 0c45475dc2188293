import threading

import pytest

from forkd import InternalError, Sandbox, UsageError
from mock_daemon import failure


def test_a_large_group_keeps_its_order_and_is_killed_whole(daemon):
    ids = [f"sb-{number}" for number in range(300)]
    with Sandbox.spawn(300) as children:
        assert children.eval("x") == ids
        assert children[1:3].eval("x") == ids[1:3]
        assert children[-1].id == ids[-1]
    assert daemon.killed() == sorted(ids)


def test_run_reaches_all_children_at_once(daemon):
    everyone = threading.Barrier(4, timeout=30)

    def answer_together(request):
        everyone.wait()
        return daemon.usual_answer(request)

    with Sandbox.spawn(4) as children:
        daemon.script += [answer_together] * 4
        assert [result.exit_code for result in children.run("true")] == [0] * 4


def test_a_failure_takes_its_childs_place(daemon):
    with Sandbox.spawn(3) as children:
        first, second, third = children.map(lambda child: {"sb-0": "a", "sb-2": "c"}[child.id])
    assert (first, type(second), third) == ("a", KeyError, "c")


def test_concurrency_bounds_the_threads(daemon):
    with Sandbox.spawn(8) as children:
        threads = children.map(lambda child: child.ping() and threading.get_ident(), concurrency=2)
        with pytest.raises(UsageError, match="concurrency"):
            children.map(print, concurrency=0)
    assert len(set(threads)) <= 2


def test_one_failed_kill_spares_no_other_child(daemon):
    children = Sandbox.spawn(3, keep=True)
    daemon.script.append(failure(500, "internal"))
    with pytest.raises(InternalError):
        children.kill()
    assert daemon.killed() == ["sb-0", "sb-1", "sb-2"]
