import io
import os
from pathlib import Path

import pytest

import forkd
from support import PATIENCE_SECS, both_clients


@pytest.fixture
def directory():
    return f"/tmp/{os.urandom(4).hex()}"


def test_a_files_life(guest, directory):
    files, path = guest.files, f"{directory}/new/a b&?#% é 名.txt"
    data = os.urandom(3 << 19)
    for content, expected in ((data, data), (io.BytesIO(b"\xff"), b"\xff"), ("", b"")):
        files.write(path, content)
        assert files.read_bytes(path) == expected
    files.write(path, "é\r\n", mode=0o600)
    [entry] = files.list(f"{directory}/new")
    assert (entry.path, entry.type, entry.size, entry.mode) == (path, "file", 4, 0o600)
    assert files.stat(path) == entry

    files.mkdir(f"{directory}/other/deep")
    files.move(path, f"{directory}/other/b")
    assert (files.exists(path), files.read(f"{directory}/other/b")) == (False, "é\r\n")
    with pytest.raises(forkd.ControllerError, match="permission"):
        files.read(f"{directory}/other/b", user="user")
    files.remove(directory)
    for call in (files.read, files.list, files.stat, files.remove, files.watch):
        with pytest.raises(FileNotFoundError, match=directory):
            call(directory)


@pytest.mark.parametrize("place", ["guest", "volume"])
def test_errors_are_those_of_a_local_disk(api, guest, shared, directory, tmp_path, place):
    volume = api.Volume.create(os.path.basename(directory), **shared[1])
    files = (guest if place == "guest" else volume).files
    for name in ("file", "dir/full", "other/full"):
        files.write(f"{directory}/{name}", "x")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    read, write = (files.read, open), (lambda p: files.write(p, ""), lambda p: open(p, "w"))  # noqa: SIM115
    move, mkdir = (files.move, os.rename), (files.mkdir, lambda p: os.makedirs(p, exist_ok=True))
    for (remote, local), *names in [
        (read, "dir"),
        (read, "file/below"),
        (write, "dir"),
        (write, "new/"),
        (write, "file/below"),
        ((files.list, os.listdir), "file"),
        ((files.stat, os.stat), "file/below"),
        ((files.remove, os.remove), "file/below"),
        (mkdir, "file"),
        (mkdir, "file/below"),
        (move, "file", "dir"),
        (move, "dir", "file"),
        (move, "dir", "other"),
    ]:
        with pytest.raises(OSError, match="Errno") as expected:
            local(*(f"{tmp_path}/{name}" for name in names))
        with pytest.raises(forkd.ControllerError) as raised:
            remote(*(f"{directory}/{name}" for name in names))
        assert isinstance(raised.value, expected.type), names
        assert raised.value.errno == expected.value.errno, names
    assert not files.exists(f"{directory}/file/below")
    volume.delete()


def test_a_user_who_may_not_gets_a_permission_error(guest):
    with pytest.raises(PermissionError):
        guest.files.read("/etc/shadow", user="user")
    with pytest.raises(PermissionError):
        guest.files.write("/etc/new", "", user="user")


def test_dots_after_a_link_lead_where_they_do_for_a_command(guest, directory):
    guest.files.write(f"{directory}/real/a", "beside the target")
    guest.files.write(f"{directory}/a", "beside the link")
    guest.commands.run("mkdir real/deep; ln -s real/deep link", cwd=directory)
    assert guest.files.read(f"{directory}/link/../a") == "beside the target"


def test_a_relative_path_is_in_the_users_home(guest):
    guest.files.write("mine", "x", user="user")
    assert guest.files.stat("/home/user/mine").owner == "user"


def test_a_name_that_is_not_utf_8_can_be_passed_back(guest, directory):
    guest.files.write(f"{directory}/caf\udce9", "latin")
    [entry] = guest.files.list(directory)
    assert (entry.name, guest.files.read(entry.path)) == ("caf\udce9", "latin")


def test_a_missing_sandbox_is_no_missing_file(shared):
    gone = forkd.Sandbox(target="sb-0:8888", spawn=False, **shared[1])
    with pytest.raises(forkd.NotFoundError, match="sandbox"):
        gone.files.exists("/a")


@both_clients
def test_directories_and_files_go_both_ways(guest, directory, tmp_path):
    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    (source / ("é" * 100)).write_bytes(os.urandom(70_000))
    (source / "tool").write_text("#!/bin/sh\necho ran\n")
    (source / "tool").chmod(0o755)
    (source / "link").symlink_to("tool")
    guest.files.upload(source, directory)
    made = guest.commands.run("./link; ln -s /etc/passwd out; ln -s . self", cwd=directory)
    assert made.stdout == "ran\n"

    with pytest.warns(UserWarning, match="left out 1: 'out'"):
        copy = guest.files.download(f"{directory}/self", tmp_path / "copy")
    (copy / "self").unlink()

    def described(root):
        return {
            path.name: (path.lstat().st_mode & 0o170700, path.is_file() and path.read_bytes())
            for path in root.iterdir()
        }

    assert described(copy) == described(source)

    guest.files.upload(source / "tool", f"{directory}/bin/")
    assert guest.commands.run([f"{directory}/bin/tool"]).stdout == "ran\n"
    assert guest.files.download(f"{directory}/link", tmp_path) == tmp_path / "link"
    assert Path(tmp_path / "link").read_text() == (source / "tool").read_text()
    with pytest.raises(FileNotFoundError):
        guest.files.download(f"{directory}/absent", tmp_path / "new" / "absent")
    assert not (tmp_path / "new").exists()


@both_clients
def test_a_watch(guest, directory):
    guest.files.mkdir(f"{directory}/inner")
    with guest.files.watch(directory, recursive=True, timeout=PATIENCE_SECS) as changes:
        guest.commands.run("echo x >inner/a; rm inner/a", cwd=directory)
        seen = []
        for change in changes:
            seen.append(change)
            if change.type == "removed":
                break
    assert seen[0] == forkd.FileEvent(type="created", path=f"{directory}/inner/a")
    with pytest.raises(forkd.WaitTimeoutError):
        [*iter(guest.files.watch(directory, timeout=0.3))]
