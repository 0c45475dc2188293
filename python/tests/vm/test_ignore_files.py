"""What a build uploads, by a real daemon's reading of ignore files."""

import io
import tarfile
from pathlib import Path

import pytest

import forkd
from forkd import _calls, _transfer
from forkd._daemon import Daemon

pytestmark = pytest.mark.usefixtures("daemon")

FILES = [".env", "a.py", "a.pyc", "é.log", "lib/.env", "lib/b.pyc", "lib/keep/c", "lib.txt"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        Path("app", name).parent.mkdir(parents=True, exist_ok=True)
        Path("app", name).write_text(name)


@pytest.fixture
def copied(monkeypatch):
    """The names that Python uploads for a copy."""
    upload, sent = _calls.upload, []

    def record(chunks):
        sent.append(b"".join(chunks))
        return upload(sent[-1:])

    def names(source):
        _transfer.upload_copies(Daemon(None, None), {source: "/srv/"})
        with tarfile.open(fileobj=io.BytesIO(sent[-1])) as tar:
            return tar.getnames()

    monkeypatch.setattr(_calls, "upload", record)
    return names


@pytest.mark.parametrize(
    ("content", "left_out"),
    [
        (b".env\n*.pyc", ".env a.pyc"),
        (b"# note\r\n/.env \r\n**/*.pyc\r\n", ".env a.pyc lib/b.pyc"),
        ("**/.env\n?.log".encode("utf-16"), ".env lib/.env é.log"),
        (b"\xef\xbb\xbflib/", "lib lib/.env lib/b.pyc lib/keep lib/keep/c"),
        (b"lib\n!lib/keep", "lib lib/.env lib/b.pyc"),
    ],
)
def test_a_directories_own_file(copied, content, left_out):
    everything = copied("app")
    Path("app/.dockerignore").write_bytes(content)
    missing = set(everything) - set(copied("app"))
    assert missing == set(left_out.split())


def test_forkds_own_name_comes_first(copied):
    Path("app/.dockerignore").write_text("a.py")
    Path("app/.forkdignore").write_text("*\n!a.py")
    assert copied("app") == ["a.py"]


def test_the_working_directorys_file_counts_for_relative_paths(copied):
    Path(".dockerignore").write_text("**/.env\napp/lib")
    Path("app/.dockerignore").write_text("*.*\n!.env\n!a.py")
    assert copied("./app") == ["a.py"]
    for ignored in ("app/.env", "app/lib"):
        with pytest.raises(forkd.UsageError, match="absolute path"):
            copied(ignored)
    assert copied(Path("app/.env").absolute()) == [".env"]


def test_a_bad_pattern_stops_the_build(copied):
    Path("app/.dockerignore").write_text("[")
    with pytest.raises(forkd.UsageError, match=r"app/\.dockerignore: the patterns"):
        copied("app")
