"""What the unit tests and the tests on real VMs share."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Only a test that fails waits this long.
PATIENCE_SECS = 120

# For tests on VMs of what the clients do not share: their sockets, threads and tasks.
both_clients = pytest.mark.parametrize("api", ["sync", "async"], indirect=True)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def run(*command, env=None, cwd=None, check=True):
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=1200)
    assert not check or done.returncode == 0, f"{command}:\n{done.stdout}\n{done.stderr}"
    return done


def run_python(*args, **variables):
    """Run another interpreter on the package in this checkout."""
    env = os.environ | {"PYTHONPATH": str(ROOT / "python"), **variables}
    return run(sys.executable, *args, env=env)


def e2b_variables(**variables):
    lines = run("forkd", "e2b", "env", env=os.environ | variables).stdout.splitlines()
    return dict(line.removeprefix("export ").split("=", 1) for line in lines)


def python_blocks(page):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def follow_guide(name, env, directory):
    """Run a guide's blocks in one shell, but for those that install, and return the output."""
    text = (ROOT / f"docs/guides/{name}.md").read_text("utf-8")
    script = ""
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if kind == "python":
            script += f"cat >program.py <<'END'\n{block}END\n{sys.executable} program.py\n"
        elif not block.startswith("pip install"):
            script += block
    return run("sh", "-ec", f"exec </dev/null\n{script}", env=env, cwd=directory).stdout
