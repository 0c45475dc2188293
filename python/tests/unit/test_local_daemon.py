import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkd import Controller, DaemonConnectionError, NotFoundError, Sandbox, SetupError, Snapshot
from mock_daemon import HANG_UP, failure, json_lines

SCRIPT = """#!/bin/sh
cd "${0%/*}"
if [ "$2" = --help ]; then echo --json; exit; fi
echo "$*" >>calls
echo "forkd: working on $1" >&2
if [ -e "$1-fails" ]; then echo "forkd: qemu is missing" >&2; exit 1; fi
read -r answer <answer; echo "$answer"
"""


class FakeProgram:
    """A `forkd` that records its calls and names a mock as its daemon."""

    def __init__(self, directory, script=SCRIPT):
        self.directory = directory
        directory.mkdir()
        (directory / "forkd").write_text(script)
        (directory / "forkd").chmod(0o755)
        (directory / "token").write_text("from-the-file\n")
        (directory / "calls").touch()

    def announce(self, daemon, *, owned=True):
        self.daemon = daemon
        answer = {"url": daemon.url} | (
            {"token_file": str(self.directory / "token")} if owned else {}
        )
        (self.directory / "answer").write_text(json.dumps(answer))

    def calls(self):
        return (self.directory / "calls").read_text().splitlines()


@pytest.fixture(autouse=True)
def no_real_program(monkeypatch, tmp_path):
    monkeypatch.setattr("forkd._program._installed_paths", lambda: iter(()))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


@pytest.fixture
def program(tmp_path, start_mock):
    fake = FakeProgram(tmp_path / "bin")
    fake.announce(start_mock())
    return fake


def test_the_daemon_is_started_at_first_use_and_only_once(program, capsys):
    controller = Controller()
    assert program.calls() == []
    with ThreadPoolExecutor() as threads:
        list(threads.map(Controller.list_sandboxes, [controller, Controller(), Controller()]))
    assert program.calls() == ["start --json"]
    assert program.daemon.requests[0].headers["Authorization"] == "Bearer from-the-file"
    assert capsys.readouterr().err == "forkd: working on start\n"


def test_a_refused_connection_asks_again(program, start_mock):
    with Sandbox() as sb:
        program.daemon.stop()
        program.announce(start_mock())
        assert sb.eval("1") == "sb-0"
    assert program.calls() == ["start --json"] * 2


def test_a_spawn_that_may_have_arrived_is_sent_again_under_its_key(program):
    program.daemon.script.append(HANG_UP)
    Sandbox().kill()
    lost, again, _ = program.daemon.requests
    assert lost.headers["Idempotency-Key"] == again.headers["Idempotency-Key"] is not None
    assert program.calls() == ["start --json"]


@pytest.mark.parametrize("reply", [failure(404, "not_found"), failure(409, "conflict")])
def test_the_default_snapshot_is_set_up_on_first_use(program, reply):
    program.daemon.script.append(reply)
    Sandbox().kill()
    assert program.calls() == ["start --json", "setup"]


def test_a_template_or_a_build_fetches_the_kernel_on_first_use(program):
    no_kernel = failure(404, "not_found", "the kernel has not been fetched: run `forkd setup`")
    program.daemon.script.append(no_kernel)
    Sandbox("python-data").kill()
    logs = json_lines({"type": "error", **no_kernel[1]}), json_lines({"type": "done"})
    program.daemon.script += [(202, {}), logs[0], (202, {}), logs[1]]
    assert Snapshot.build("t").tag == "t"
    assert program.calls() == ["start --json", "setup --download-only", "setup --download-only"]


def test_setup_is_tried_once_and_for_no_other_tag(program):
    program.daemon.script += [failure(404, "not_found")] * 3
    for tag in ("python", "other"):
        with pytest.raises(NotFoundError):
            Sandbox(tag)
    assert program.calls() == ["start --json", "setup"]


def test_the_daemon_of_another_data_directory_is_not_set_up(program):
    program.announce(program.daemon, owned=False)
    program.daemon.script.append(failure(404, "not_found"))
    with pytest.raises(NotFoundError):
        Sandbox(token="given")
    assert program.calls() == ["start --json"]


def test_a_failed_start_says_why(program):
    (program.directory / "start-fails").touch()
    with pytest.raises(SetupError, match="qemu is missing"):
        Sandbox()


def test_another_program_of_the_same_name_is_passed_over(program, monkeypatch, tmp_path):
    other = FakeProgram(tmp_path / "rust", "#!/bin/sh\necho unrecognized subcommand >&2; exit 2\n")
    monkeypatch.setenv("PATH", f"{other.directory}:{program.directory}")
    assert Controller().base_url == program.daemon.url


def test_without_a_program_the_default_address_needs_a_token(start_mock, monkeypatch):
    tunnel = start_mock()
    monkeypatch.setattr("forkd._local.DEFAULT_URL", tunnel.url)
    with pytest.raises(DaemonConnectionError, match=r"(?s)Linux.*ssh.*FORKD_URL.*FORKD_TOKEN"):
        Sandbox()
    assert tunnel.requests == []
    assert Controller(token="given").list_sandboxes() == []
    tunnel.stop()
    with pytest.raises(DaemonConnectionError, match="ssh"):
        Controller(token="given").list_sandboxes()
