"""One scenario with E2B's package from npm, and one with its Python packages on Firecracker."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox

from support import e2b_variables, run

# Tests start without forkd's variables.
FIRECRACKER = os.environ.get("FORKD_FIRECRACKER") or shutil.which("firecracker")
TOKEN = "the-token-of-the-daemon-in-the-lab"
IN_THE_LAB = f"""set -e
mkdir "$FORKD_DATA_DIR" && cd "$FORKD_DATA_DIR"
cp -rs "$FORKD_TEST_ASSETS/assets" "$FORKD_TEST_ASSETS/blobs" .
echo {TOKEN} >token
forkd setup
exec forkd serve"""


def test_the_package_from_npm(e2b_daemon, npm_directory):
    script = (Path(__file__).parent / "e2b_scenario.mjs").read_text()
    done = run("node", "--input-type=module", "--eval", script, cwd=npm_directory)
    assert done.stdout == "passed\n"


@pytest.fixture
def lab(assets, tmp_path):
    """The address of a daemon that runs Firecracker in the lab."""
    if not FIRECRACKER:
        pytest.skip("!!! NOT TESTED: no firecracker on PATH, and FORKD_FIRECRACKER is not set !!!")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for program in ("forkd", "forkd-agent"):
        shutil.copy(shutil.which(program), tmp_path)
    shutil.copy(FIRECRACKER, tmp_path / "firecracker")
    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "FORKD_HYPERVISOR": "firecracker",
        "FORKD_NETWORK": "none",
        "FORKD_DATA_DIR": "/data",
        "FORKD_LISTEN": address,
    }
    shares = ["--data-dir", assets, "--share", assets, "--share", tmp_path]
    command = ["forkd-lab", *shares, "--publish", address, "--", "sh", "-c", IN_THE_LAB]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            said = ""
            while "listening" not in said:
                said += (line := process.stdout.readline())
                assert line, said
            yield f"http://{address}"
        finally:
            process.terminate()


@pytest.mark.slow
def test_on_firecracker(lab, monkeypatch):
    for name, value in e2b_variables(FORKD_URL=lab, FORKD_TOKEN=TOKEN).items():
        monkeypatch.setenv(name, value)
    with Sandbox.create("python", timeout=1800) as sb:
        assert (
            '"firecracker"'
            in run(
                "forkd", "ls", "--json", env=os.environ | {"FORKD_URL": lab, "FORKD_TOKEN": TOKEN}
            ).stdout
        )
        sb.files.write("number", "21")
        assert sb.commands.run("cat number; whoami").stdout == "21user\n"
        sb.run_code("x = int(open('number').read())")
        with sb.fork()[0] as fork:
            assert fork.run_code("x *= 2; x").text == "42"
        sb.pause()
        assert sb.connect().run_code("x").text == "21"
