import io
import os
import pickle
import tarfile
from pathlib import Path, PureWindowsPath

import pytest

import forkd
from mock_daemon import CutShort, failure, json_lines

FILE = {"name": "a", "path": "/a", "type": "file", "size": 1, "mode": 0o644}
FILE |= {"owner": "root", "group": "root", "modified_unix": 1}
DIR = FILE | {"type": "dir"}


@pytest.fixture
def files(daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("outside").mkdir()
    Path("outside/precious").write_text("mine")
    yield forkd.Sandbox.connect("sb-1").files
    assert os.listdir("outside") == ["precious"]
    assert Path("outside/precious").read_text() == "mine"
    assert set(os.listdir()) <= {"outside", "target"}
    assert list(tmp_path.rglob(".partial-*")) == []


def entry(name, kind=tarfile.REGTYPE, link="", data=b"", **attributes):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.size = kind, link, len(data)
    for attribute, value in attributes.items():
        setattr(header, attribute, value)
    return header.tobuf() + data + bytes(-len(data) % 512)


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, target)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, target)


def download(daemon, files, *entries, end=bytes(1024)):
    daemon.script += [(200, DIR), (200, b"".join(entries) + end)]
    return files.download("/a", "target")


def tree():
    return sorted(str(path.relative_to("target")) for path in Path("target").rglob("*"))


def test_a_directory_keeps_modes_times_and_inner_links(daemon, files):
    tool = entry("./bin/tool", data=b"x", mode=0o6755, mtime=1000)
    links = symlink("lib/up", "../bin/tool"), hard_link("same", "bin/tool")
    target = download(daemon, files, entry("./", tarfile.DIRTYPE), tool, *links, entry("a\\b:c"))
    assert tree() == ["a\\b:c", "bin", "bin/tool", "lib", "lib/up", "same"]
    assert (target / "lib/up").read_text() == (target / "same").read_text() == "x"
    status = (target / "bin/tool").stat()
    assert (status.st_mode & 0o7700, status.st_mtime) == (0o700, 1000)


@pytest.mark.parametrize(
    "entries",
    [
        lambda: [entry("../outside/new")],
        lambda: [entry("a/../../outside/precious")],
        lambda: [entry(os.path.abspath("outside/new"))],
        lambda: [hard_link("h", "../outside/precious")],
        lambda: [hard_link("h", os.path.abspath("outside/precious"))],
        lambda: [symlink("here", "."), entry("here/new")],
        lambda: [entry("old-link/new")],
        lambda: [hard_link("h", "old-link/precious")],
        lambda: [entry(".")],
        lambda: [entry("a", pax_headers={"comment": "x" * (2 << 20)})],
        lambda: [entry("d", tarfile.CHRTYPE, size=1 << 30), entry("x" * (2 << 20))],
        lambda: [entry("a"), b"not a header".ljust(512)],
    ],
)
def test_an_archive_that_leads_outside_or_is_damaged_is_refused(daemon, files, entries):
    Path("target").mkdir()
    Path("target/old-link").symlink_to("../outside")
    with pytest.raises(forkd.ArchiveError):
        download(daemon, files, *entries())


def test_what_cannot_safely_exist_is_left_out_and_named(daemon, files):
    entries = [
        symlink("absolute", os.path.abspath("outside")),
        symlink("up", "../outside"),
        symlink("here", "."),
        symlink("through", "here/../outside"),
        hard_link("hard", "here"),
        entry("device", tarfile.CHRTYPE),
        entry("up/new"),
    ]
    with pytest.warns(UserWarning, match="left out 5: 'absolute'.*'device'"):
        download(daemon, files, *entries)
    assert tree() == ["here", "up", "up/new"]


def test_links_that_were_there_are_replaced_and_not_written_through(daemon, files):
    Path("target").mkdir()
    Path("target/soft").symlink_to("../outside/precious")
    Path("target/a").symlink_to("../outside/precious")
    os.link("outside/precious", "target/hard")
    download(daemon, files, entry("soft", data=b"1"), entry("hard", data=b"2"))
    daemon.script += [(200, FILE | {"name": "../outside/precious"}), (200, b"3")]
    assert files.download("/a", "target") == Path("target/a")
    assert [Path("target", name).read_text() for name in ("soft", "hard", "a")] == ["1", "2", "3"]


@pytest.mark.parametrize(
    "name",
    ["..\\x", "\\x", "C:x", "C:/x", "a:stream", "NUL", "d/con.txt", "COM1 .x", ".. /x", "a.", "a?"],
)
def test_windows_gets_no_name_that_is_special_there(daemon, files, monkeypatch, name):
    monkeypatch.setattr("forkd._untar._WINDOWS", True)
    with pytest.warns(UserWarning, match="left out 3"):
        download(
            daemon, files, entry(name), symlink("s", name), hard_link("h", name), entry("cone")
        )
    assert tree() == ["cone"]


def test_a_download_that_breaks_leaves_no_half_file(daemon, files):
    whole = entry("whole", data=b"x")
    daemon.script += [
        (200, DIR),
        (200, CutShort(whole + entry("half", data=bytes(200_000))[:-9999])),
    ]
    with pytest.raises(forkd.DaemonConnectionError):
        files.download("/a", "target")
    with pytest.raises(forkd.ArchiveError, match="cut short"):
        download(daemon, files, whole, end=b"")
    daemon.script += [(200, FILE), (200, CutShort(b"new"))]
    with pytest.raises(forkd.DaemonConnectionError):
        files.download("/a", "target/whole")
    assert (tree(), Path("target/whole").read_text()) == (["whole"], "x")


def test_a_missing_file_is_told_from_a_missing_sandbox(api, daemon):
    files = api.Sandbox.connect("sb-1").files
    daemon.script += [
        (404, {"error": "/a: no such file", "code": "not_found", "errno": "ENOENT"})
    ] * 2
    assert not files.exists("/a")
    with pytest.raises(FileNotFoundError, match=r"^/a: no such file") as raised:
        files.read("/a")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (isinstance(error, forkd.NotFoundError), error.status, error.errno) == (True, 404, 2)

    daemon.script.append(failure(404, "not_found", "sandbox sb-1 not found"))
    with pytest.raises(forkd.NotFoundError) as raised:
        files.exists("/a")
    assert not isinstance(raised.value, FileNotFoundError)


@pytest.mark.parametrize(
    "data",
    [lambda: "é", lambda: "é".encode(), lambda: io.StringIO("é"), lambda: bytearray(b"\xc3\xa9")],
)
def test_write_takes_text_bytes_and_files(api, daemon, data):
    api.Sandbox.connect("sb-1").files.write(PureWindowsPath("/a b/&"), data(), mode=0o755, user="u")
    request = daemon.requests[-1]
    assert request.path == "/v1/sandboxes/sb-1/files?path=%2Fa+b%2F%26&user=u&mode=0755"
    assert request.body == "é".encode()


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda files: files.write("/a", 5), forkd.UsageError),
        (lambda files: files.write("/a", "", mode="755"), forkd.UsageError),
        (lambda files: files.remove(""), forkd.UsageError),
        (lambda files: files.upload("absent", "/a"), FileNotFoundError),
        (lambda files: files.upload(os.devnull, "/a"), forkd.UsageError),
    ],
)
def test_a_mistake_sends_nothing(daemon, files, mistake, error):
    with pytest.raises(error) as raised:
        mistake(files)
    assert (isinstance(raised.value, forkd.ForkdError), len(daemon.requests)) == (True, 1)


def test_bytes_are_not_passed_off_as_text(daemon, files):
    daemon.script += [(200, b"\xe9")] * 2
    with pytest.raises(forkd.NotTextError, match="read_bytes"):
        files.read("/a")
    assert files.read("/a", encoding="latin-1") == "é"


@pytest.mark.parametrize(
    ("last", "error"),
    [
        ([], forkd.DaemonConnectionError),
        ([{"type": "error", "error": "x", "code": "rolled_back"}], forkd.RolledBackError),
    ],
)
def test_a_watch_never_ends_in_silence(api, daemon, last, error):
    files, seen = api.Sandbox.connect("sb-1").files, []
    daemon.script.append(json_lines({"type": "ready"}, {"type": "created", "path": "/a/b"}, *last))
    with pytest.raises(error):
        seen.extend(iter(files.watch("/a")))
    assert seen == [forkd.FileEvent(type="created", path="/a/b")]
