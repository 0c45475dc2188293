import time

import pytest

from forkd import ConflictError, InvalidRequestError, NotFoundError, Sandbox


@pytest.fixture
def sb(daemon):
    with Sandbox(labels={"team": "a"}, ttl_secs=9000, idle_pause_secs=8000) as sandbox:
        sandbox.eval("x = 1")
        yield sandbox


def test_forks_inherit_and_then_diverge(sb):
    with sb.fork(2, env={"A": "fork"}) as children:
        children[0].eval("x += 1")
        assert [*children.eval("x"), sb.eval("x")] == ["2", "1", "1"]
        assert children[1].commands.run("echo $A").stdout == "fork\n"
        info = children[0].info()
        assert (info.forked_from, info.labels, info.idle_pause_secs) == (sb.id, {"team": "a"}, 8000)


def test_a_call_wakes_a_paused_sandbox(sb):
    sb.pause()
    assert (sb.info().state, sb.info().pid) == ("paused", None)
    assert sb.eval("x") == "1"
    sb.pause()
    sb.resume()
    assert sb.info().state == "running"


def test_update_changes_only_what_is_given(sb):
    assert sb.info().expires_at_unix > time.time()
    sb.update(ttl_secs=0)
    info = sb.info()
    assert (info.expires_at_unix, info.idle_pause_secs, info.labels) == (None, 8000, {"team": "a"})
    sb.update(idle_pause_secs=0, labels={})
    assert (sb.info().idle_pause_secs, sb.info().labels) == (None, {})


def test_a_chain(daemon, sb):
    job = {"job": "chain"}
    first = sb.branch(labels=job, ttl_secs=9000)
    sb.eval("x = 2")
    assert sb.branch("second", mode="live", wait=False, labels=job) == "second"
    sb.rollback(first)
    assert (sb.eval("x"), sb.info().branch_count) == ("1", 2)

    daemon.create_snapshot("third", from_="second", warm="x += 1")
    assert daemon.snapshot_info("third")["ancestors"] == ["python", first, "second"]
    assert {each["tag"] for each in daemon.list_snapshots(job)} == {first, "second"}
    daemon.compact_snapshot("third", "flat")
    with pytest.raises(ConflictError):
        daemon.delete_snapshot("second")
    daemon.delete_snapshot("second", cascade=True)
    with pytest.raises(NotFoundError):
        daemon.snapshot_info("third")
    assert daemon.delete_snapshots(job, force=True) == [first]

    sb.rollback("flat")
    daemon.delete_snapshot("flat")
    assert sb.eval("x") == "3"


def test_a_workspace(daemon):
    first = daemon.create_workspace("desk")["live_sandbox_id"]
    daemon.eval_code(first, "x = 5")
    daemon.suspend_workspace("desk")
    assert daemon.get_workspace("desk")["status"] == "suspended"
    second = daemon.resume_workspace("desk")["live_sandbox_id"]
    assert daemon.eval_code(second, "x")["result"] == "5"
    assert [each["name"] for each in daemon.list_workspaces()] == ["desk"]
    daemon.delete_workspace("desk")


def test_a_refusal_arrives_though_the_upload_is_not_over(daemon, tmp_path):
    with (tmp_path / "zeros").open("wb") as file:
        file.truncate(256 << 20)
    with pytest.raises(InvalidRequestError, match="not a pack"):
        daemon.unpack_snapshot(tmp_path / "zeros")


@pytest.mark.slow
def test_a_restart_keeps_the_disk_alone(sb):
    sb.commands.run("echo kept >/mark; sync")
    sb.restart()
    assert sb.eval("'x' in globals(), open('/mark').read()") == r"(False, 'kept\n')"


@pytest.mark.slow
def test_a_pack_brings_a_snapshot_back(daemon, sb, tmp_path):
    path = daemon.pack_snapshot(sb.branch("packed"), tmp_path / "pack")
    with pytest.raises(ConflictError):
        daemon.unpack_snapshot(path)
    daemon.delete_snapshot("packed")
    sb.eval("del x")
    sb.rollback(daemon.unpack_snapshot(path, "unpacked")["tag"])
    daemon.delete_snapshot("unpacked")
    assert sb.eval("x") == "1"
