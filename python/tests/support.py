"""What the unit tests and the tests on real VMs share."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, env=None, cwd=None, check=True):
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert not check or done.returncode == 0, f"{command}:\n{done.stdout}\n{done.stderr}"
    return done


def run_python(*args, **variables):
    """Run another interpreter on the package in this checkout."""
    env = os.environ | {"PYTHONPATH": str(ROOT / "python"), **variables}
    return run(sys.executable, *args, env=env)


def python_blocks(page):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
