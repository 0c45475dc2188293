import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from forkd import Controller, Sandbox
from support import PATIENCE_SECS, ROOT, e2b_variables, run, run_python


def required_directory(variable):
    if directory := os.environ.get(variable):
        return Path(directory)
    message = f"NOT TESTED: {variable} is not set; `make test` sets it"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def copy_data(source, target):
    """Copy the kernel, the images and any snapshots."""
    for name in ("blobs", "assets"):
        shutil.copytree(source / name, target / name, symlinks=True, copy_function=link_or_copy)
        for template in source.parent.glob(f"templates/{name}/*"):
            if not (target / name / template.name).exists():
                (target / name / template.name).symlink_to(template)
    if (source / "snapshots").exists():
        run("cp", "-a", source / "snapshots", source / "layers", target)  # which keeps holes


@contextmanager
def new_data_directory(source):
    """A copy of a data directory, with as yet no daemon."""
    with tempfile.TemporaryDirectory(prefix="forkd-py-") as directory:
        copy_data(source, Path(directory))
        settings = {"FORKD_DATA_DIR": directory, "FORKD_LISTEN": "127.0.0.1:0"}
        try:
            yield settings
        finally:
            run("forkd", "stop", "--kill", env={"PATH": os.environ["PATH"], **settings})


@pytest.fixture(scope="session")
def assets():
    directory = required_directory("FORKD_TEST_ASSETS")
    # The devices of the backend netns lead to guests.
    if [name for _, name in socket.if_nameindex() if not name.startswith("forkd")] != ["lo"]:
        pytest.fail("these tests start daemons: run them with loopback alone, under .ci/offline")
    if not shutil.which("forkd"):
        pytest.fail("forkd is not on PATH: run `make build`, and put bin/ there")
    return directory


@pytest.fixture(scope="session")
def wheelhouse():
    return required_directory("FORKD_TEST_WHEELHOUSE")


@pytest.fixture(scope="session")
def npm_directory():
    directory = required_directory("FORKD_TEST_NPM")
    if int(run("node", "--print", "parseInt(process.versions.node)").stdout) < 20:
        pytest.skip("!!! NOT TESTED: E2B's package needs Node.js 20 or later !!!")
    return directory


@pytest.fixture(scope="session")
def first_use(assets):
    """The shared daemon's settings, and what the script that caused it to start printed."""
    with new_data_directory(assets) as settings:
        program = "import forkd; print(forkd.Sandbox('python').eval('6 * 7'))"
        yield settings, run_python("-c", program, FORKD_URL="", FORKD_TOKEN="", **settings)


@pytest.fixture(scope="session")
def prepared(first_use, tmp_path_factory):
    """The shared data directory before any test adds to it. It spares other daemons a boot."""
    copy = tmp_path_factory.mktemp("prepared")
    copy_data(Path(first_use[0]["FORKD_DATA_DIR"]), copy)
    yield copy
    shutil.rmtree(copy)


@pytest.fixture
def daemon(first_use, prepared, monkeypatch):
    """Point this process and its children at the shared daemon, and allow no sandbox to stay."""
    settings, _ = first_use
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    controller = Controller()
    yield controller
    left = [sandbox["id"] for sandbox in controller.list_sandboxes()]
    for sandbox_id in left:
        controller.kill_sandbox(sandbox_id)
    for snapshot in controller.list_snapshots():  # an example may leave its branch
        if snapshot["tag"] != "python":
            controller.delete_snapshot(snapshot["tag"], force=True)
    assert left == []


@pytest.fixture
def e2b_daemon(daemon, monkeypatch):
    """Point E2B's SDKs at the shared daemon too."""
    variables = e2b_variables()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def unused_data_directory(assets):
    with new_data_directory(assets) as settings:
        yield settings


@pytest.fixture
def prepared_data_directory(prepared):
    """For a test that needs a daemon of its own."""
    with new_data_directory(prepared) as settings:
        yield settings


@pytest.fixture
def tenants_daemon(prepared_data_directory, monkeypatch):
    """Point this process at a daemon of its own, which takes tenants even under emulation."""
    for name, value in (prepared_data_directory | {"FORKD_REQUIRE_KVM": "false"}).items():
        monkeypatch.setenv(name, value)
    return Controller()


@pytest.fixture(scope="session")
def long_commands(prepared):
    """A script that only waits for over a minute, on a daemon of its own."""
    command = [sys.executable, Path(__file__).with_name("long_commands.py")]
    with new_data_directory(prepared) as settings:
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT / "python"), **settings}
        env["FORKD_DNS"] = "none"
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as script:
            yield script
            script.terminate()


@pytest.fixture(scope="session", autouse=True)
def start_long_commands_early(request):
    """The other tests then run while it waits."""
    if any("long_commands" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("long_commands")


@pytest.fixture(scope="module")
def shared(first_use, prepared):
    """A sandbox for all the tests of a module that can share one."""
    settings, _ = first_use
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (settings | {"FORKD_URL": "", "FORKD_TOKEN": ""}).items():
            patch.setenv(name, value)
        controller = Controller()
        controller.list_snapshots()  # finds the daemon again, if a test has stopped it
        where = {"url": controller.base_url, "token": controller.token}
    with Sandbox("python", env={"A": "spawn"}, **where) as sandbox:
        yield sandbox.id, where


@pytest.fixture
def guest(api, shared):
    """The shared sandbox, through the test's client."""
    sandbox_id, where = shared
    return api.Sandbox.connect(sandbox_id, timeout=PATIENCE_SECS, **where)
