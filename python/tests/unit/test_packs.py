import os
from pathlib import Path

import pytest

from forkd import Controller, DaemonConnectionError, LocalFileError, NotFoundError, UsageError
from mock_daemon import CutShort, failure

CONTENT = os.urandom(3 << 20)


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_pack_goes_to_a_file_and_back(daemon):
    daemon.script += [(200, CONTENT), (201, {"tag": "new"})]
    path = Controller().pack_snapshot("t")
    assert os.listdir() == [str(path)] == ["t.forkd-snapshot.tar.zst"]
    assert Controller().unpack_snapshot(path, "new") == {"tag": "new"}
    download, upload = daemon.requests
    assert (download.path, upload.path) == ("/v1/snapshots/t/pack", "/v1/snapshots/unpack?tag=new")
    assert upload.body == CONTENT


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ((200, CutShort(CONTENT)), DaemonConnectionError),
        (failure(404, "not_found"), NotFoundError),
    ],
)
def test_a_failed_pack_leaves_the_old_file_and_no_other(daemon, reply, error):
    Path("old").write_text("old")
    daemon.script.append(reply)
    with pytest.raises(error):
        Controller().pack_snapshot("t", "old")
    assert (os.listdir(), Path("old").read_text()) == (["old"], "old")


def test_a_bad_path_is_named_before_anything_is_sent(daemon):
    with pytest.raises(LocalFileError, match="absent/pack"):
        Controller().pack_snapshot("t", "absent/pack")
    with pytest.raises(UsageError, match="not a regular file"):
        Controller().pack_snapshot("t", ".")
    with pytest.raises(LocalFileError, match="absent"):
        Controller().unpack_snapshot("absent")
    assert daemon.requests == []
