import re
from pathlib import Path

import pytest

from support import ROOT, python_blocks, run_python

pytestmark = pytest.mark.usefixtures("daemon")

BLOCKS = {
    f"{page}-{number}": block
    for page in ("README.md", "docs/python.md")
    for number, block in enumerate(python_blocks(page), 1)
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_documented_example_runs_cleanly(name):
    assert run_python("-W", "error::DeprecationWarning", "-c", BLOCKS[name]).stderr == ""


def test_the_demo():
    shown = run_python(ROOT / "python/examples/demo.py").stdout
    results = dict(re.findall(r"(sb-\w+) +(\d+\.\d+)$", shown, re.MULTILINE))
    assert len(set(results.values())) >= 10
    for label in ("cold boot", r"fork \(median.*\)", "cold boot / fork", r"\(PSS\)", "private"):
        assert re.search(rf"{label} +\d", shown), shown
    isolation = re.search(r"Isolation: (kvm|emulated)", shown)[1]
    assert ("not a security boundary" in shown) == (isolation == "emulated")


def test_a_program_written_for_the_rust_forkd():
    assert run_python(Path(__file__).with_name("rust_forkd_program.py")).stdout.splitlines() == [
        "404 sandbox ID not found",
        "forkd eval: ZeroDivisionError: division by zero",
    ]
