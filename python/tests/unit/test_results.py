"""A result is right, or it is an error."""

import errno
import pickle

import pytest

import forkd
from mock_daemon import failure
from mock_websocket import EXIT, says

RESULT, VALUE = 2, EXIT | {"has_result": True}


@pytest.fixture
def sb(api, daemon):
    return api.Sandbox.connect("sb-1")


def gap(to):
    return {"type": "gap", "to": to}


def test_check_raises_with_the_result(sb, daemon):
    assert sb.commands.run("x", check=True).exit_code == 0
    daemon.script += [(200, {"stdout": "", "stderr": "bm8K", "exit_code": 3})] * 2
    assert sb.commands.run("x").exit_code == 3
    with pytest.raises(forkd.CommandError, match=r"^the command exited with 3: no$") as raised:
        sb.commands.run("x", check=True)
    assert pickle.loads(pickle.dumps(raised.value)).result.stderr == "no\n"

    daemon.talks.append(says(b"so far", EXIT | {"exit_code": 124, "timed_out": True}))
    with pytest.raises(forkd.CommandError, match="timed out") as raised:
        sb.commands.run("x", check=True, on_stdout=len)
    assert raised.value.result.stdout == "so far"


def test_check_in_a_group_puts_the_error_in_the_childs_place(api, daemon):
    with api.Sandbox.spawn(1) as group:
        daemon.script.append((200, {"stdout": "", "stderr": "", "exit_code": 127}))
        [error] = group.run("x", check=True)
    assert error.result.exit_code == 127


@pytest.mark.parametrize(
    "messages",
    [
        [*[(RESULT, b"x" * (1 << 20))] * 17, VALUE],
        [gap(9), (RESULT, b"89"), VALUE],
        [(RESULT, b"12"), gap(9), VALUE],
        [gap(9), b"later", VALUE],
        [gap(9), EXIT | {"exit_code": 1}],
    ],
)
def test_a_streamed_value_or_exception_that_is_not_whole_is_an_error(sb, daemon, messages):
    daemon.talks.append(says(*messages))
    reply = sb.start_code("x").wait()
    assert (reply.result is None, reply.exit_code, reply.truncated) == (True, 1, True)
    assert reply.error.startswith("OutputError")


def test_a_value_after_lost_prints_is_whole(sb, daemon):
    daemon.talks.append(says(gap(9), b"printed", (RESULT, b"42"), VALUE))
    reply = sb.start_code("x").wait()
    assert (reply.result, reply.error, reply.truncated) == ("42", None, True)


@pytest.mark.parametrize(
    ("name", "code", "ours", "systems"),
    [
        ("EACCES", "invalid", forkd.InvalidRequestError, PermissionError),
        ("EPERM", "invalid", forkd.InvalidRequestError, PermissionError),
        ("EISDIR", "invalid", forkd.InvalidRequestError, IsADirectoryError),
        ("ENOTDIR", "invalid", forkd.InvalidRequestError, NotADirectoryError),
        ("EROFS", "invalid", forkd.InvalidRequestError, OSError),
        ("EEXIST", "conflict", forkd.ConflictError, FileExistsError),
        ("ENOTEMPTY", "conflict", forkd.ConflictError, OSError),
        ("ENOSPC", "disk_full", forkd.DiskFullError, OSError),
        ("ENOENT", "not_found", forkd.GuestFileNotFoundError, FileNotFoundError),
    ],
)
def test_a_file_error_is_ours_and_the_systems(sb, daemon, name, code, ours, systems):
    status, body = failure(400, code, "/a: why")
    daemon.script.append((status, body | {"errno": name}))
    with pytest.raises(ours, match=r"^/a: why") as raised:
        sb.files.read("/a")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (isinstance(error, systems), error.errno) == (True, getattr(errno, name))


def test_a_local_file_error_has_the_systems_class_too(sb, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError) as raised:
        sb.files.upload(tmp_path / "file/below", "/a")
    assert isinstance(raised.value, forkd.LocalFileError)
