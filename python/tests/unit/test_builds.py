import hashlib
import io
import os
import tarfile
from pathlib import Path

import pytest

import forkd
from mock_daemon import json_lines

WRITING = 202, {"status": "writing"}
BUILT = WRITING, json_lines({"type": "done"})


def stored(request):
    return 201, {"upload": "sha256:" + hashlib.sha256(request.body).hexdigest()}


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app/lib").mkdir(parents=True)
    Path("app/lib/b").write_text("b")
    Path("app/a").write_text("a")
    Path("app/link").symlink_to("lib")


def test_the_same_files_give_the_same_request(api, daemon):
    for time in (1, 2):
        os.utime("app/a", (time, time))
        daemon.script += [stored, stored, *BUILT]
        api.Snapshot.build("t", copy={"app": "/srv", Path("app/a"): "/etc/b"}, run="make")
    directory, file, first, _, _, _, second, _ = (request.body for request in daemon.requests)
    assert first == second
    assert [step["to"] for step in first["copy"]] == ["/srv", "/etc"]
    assert (first["run"], first["reuse"]) == (["make"], True)
    with tarfile.open(fileobj=io.BytesIO(directory)) as tar:
        assert tar.getnames() == ["a", "lib", "lib/b", "link"]
        assert (tar.extractfile("lib/b").read(), tar.getmember("link").linkname) == (b"b", "lib")
    with tarfile.open(fileobj=io.BytesIO(file)) as tar:
        assert tar.getnames() == ["b"]


def test_steps_keep_their_order(daemon):
    daemon.script += [stored, *BUILT]
    forkd.Snapshot.build("t", steps=["first", {"app/a": "."}, "last"])
    first, copy, last = daemon.requests[1].body["steps"]
    assert (first, copy["copy"]["to"], last) == ({"run": "first"}, ".", {"run": "last"})


def test_a_compose_file_gets_only_the_variables_that_it_names(daemon, monkeypatch):
    monkeypatch.setenv("VERSION", "17")
    monkeypatch.setenv("PRIVATE", "sesame")
    Path("app/compose.yaml").write_text("services: {db: {image: 'postgres:$VERSION'}}")
    daemon.script += [stored, *BUILT]
    forkd.Snapshot.build("t", compose="app/compose.yaml", context=".")
    context, request, _ = (request.body for request in daemon.requests)
    assert (request["compose"], request["compose_env"]) == ("app/compose.yaml", {"VERSION": "17"})
    with tarfile.open(fileobj=io.BytesIO(context)) as tar:
        assert {"app/compose.yaml", "app/lib/b"} < set(tar.getnames())
    with pytest.raises(forkd.UsageError, match="outside the context"):
        forkd.Snapshot.build("t", compose="app/compose.yaml", context="app/lib")


def test_only_a_path_is_uploaded_as_the_image(daemon):
    daemon.script += [*BUILT, stored, *BUILT]
    forkd.Snapshot.build("t", image="app", registry_auth={"token": "x"})
    with pytest.raises(ValueError, match="not a tar file"):
        forkd.Snapshot.build("t", image="./app/a")
    with tarfile.open("root", "w") as root:
        root.add("app")
    forkd.Snapshot.build("t", image="./root")
    named, _, _, local, _ = (request.body for request in daemon.requests)
    assert (named["image"], named["registry_auth"]) == ("app", {"token": "x"})
    assert (
        local["image"] == "upload:sha256:" + hashlib.sha256(Path("root").read_bytes()).hexdigest()
    )
    with pytest.raises(FileNotFoundError, match=r"absent\.tar"):
        forkd.Snapshot.build("t", image="absent.tar")


def test_the_log_resumes_and_the_snapshot_knows_its_daemon(api, start_mock):
    daemon, log = start_mock(), []
    daemon.script += [
        WRITING,
        json_lines({"type": "log", "text": "one\n", "offset": 4}),
        json_lines({"type": "log", "text": "two\n", "offset": 8}, {"type": "done"}),
    ]
    snapshot = api.Snapshot.build("t", on_log=log.append, url=daemon.url, token="mine")
    assert (log, daemon.requests[-1].path) == (["one\n", "two\n"], "/v1/snapshots/t/log?offset=4")
    with api.Sandbox(snapshot) as sb:
        assert sb.tag == "t"
    assert daemon.requests[-1].headers["Authorization"] == "Bearer mine"


def test_a_failed_build_raises_its_cause(api, daemon):
    daemon.script += [WRITING, json_lines({"type": "error", "error": "step 2", "code": "invalid"})]
    with pytest.raises(forkd.InvalidRequestError, match="step 2"):
        api.Snapshot.build("t")
