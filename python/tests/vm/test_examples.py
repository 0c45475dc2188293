import re
from pathlib import Path

import pytest

from support import ROOT, run_python

pytestmark = pytest.mark.usefixtures("daemon")

EXAMPLES = ROOT / "python" / "examples"


def test_an_evaluation():
    lines = run_python(EXAMPLES / "evaluate.py").stdout.splitlines()
    assert dict(line.split()[:2] for line in lines[1:-2]) == {
        "mean": "pass",
        "unaccent": "pass",
        "median": "fail",
        "collatz": "timeout",
        "vandal": "fail",
        "users": "pass",
    }
    assert "AssertionError: wrong for an even count" in lines[3]
    assert lines[-1] == "3 of 6 passed"


@pytest.mark.slow
def test_a_chart(tmp_path):
    shown = run_python(EXAMPLES / "chart.py", tmp_path / "chart.png").stdout
    assert re.search(r"(?s)read 6 rows\nwrote .*north +41\nsouth +37", shown), shown
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_fork_in_mid_thought():
    shown = run_python(EXAMPLES / "mid_thought.py").stdout
    assert "a mistake: forkd eval: NameError" in shown
    assert shown.endswith(
        "loaded the data\ntried a parabola\n\nThe source's notes:\nloaded the data\n"
    )


def test_a_database_for_each_test():
    flags = ["-p", "no:cacheprovider", "-q"]
    assert "3 passed" in run_python("-m", "pytest", *flags, EXAMPLES / "test_database.py").stdout


@pytest.mark.slow
def test_the_demo():
    shown = run_python(EXAMPLES / "demo.py").stdout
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


@pytest.mark.slow
def test_four_patches_for_a_bug():
    shown = run_python(EXAMPLES / "fix_a_bug.py").stdout
    outcomes = re.findall(r"^forkd/\w+/\d (\w+) (\w+)", shown, re.MULTILINE)
    assert [outcome for outcome, _ in outcomes] == ["failed", "failed", "scored", "failed"]
    assert outcomes[1][1] == "TypeError"
    assert "\n+    return (values[n // 2] + values[(n - 1) // 2]) / 2\n" in shown
    assert re.findall("^released: .*", shown, re.MULTILINE) == ["released: {'fixed_by': '2'} sent"]


@pytest.mark.slow
def test_a_beam_search(daemon):
    assert run_python(EXAMPLES / "beam_search.py").stdout == "(46, ['* 4', '* 4', '- 2'])\n"
    assert [each["tag"] for each in daemon.list_snapshots()] == ["python"]
