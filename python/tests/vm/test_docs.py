"""Runs every guide, and every other Python block of the docs, as it stands."""

import os

import pytest

from support import ROOT, follow_guide, pages, python_blocks, run_python

# These need servers on a network of their own, and so are run by cmd/forkd/e2e.
ELSEWHERE = {"network.md", "secrets.md"}

BLOCKS = {
    f"{page.name}-{number}": block
    for page in pages()
    if page.name not in ELSEWHERE and page.parent.name != "guides"
    for number, block in enumerate(python_blocks(page), 1)
}


@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize("name", BLOCKS)
def test_a_documented_example_runs_cleanly(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(BLOCKS[name])
    assert run_python("-W", "error::DeprecationWarning", "example.py").stderr == ""


# What each guide says that its reader will see, in order.
GUIDES = {
    "first-sandbox": ["42\n", "running", "hello\n", "1000\n", "1000\n", "hello\n", "'499500']"],
    "agent-loop": ["ls calc.py -> 2", "+def add(a, b): return a + b", "a + b\n", "'seed': 3"],
    "from-docker": ["hello\n", "changed\n", "running"],
    "from-e2b": ["42 user"],
    "troubleshooting": ["failed", "Kernel panic", "kept\n", "example.com", "SHARED"],
}


@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_does_what_it_says(name, prepared_data_directory, tmp_path):
    env = os.environ | prepared_data_directory | {"PYTHONPATH": str(ROOT / "python")}
    rest = follow_guide(name, env | {"FORKD_DNS": "127.0.0.1"}, tmp_path)
    for promised in GUIDES[name]:
        assert promised in rest
        rest = rest.split(promised, 1)[1]


def test_no_guide_is_left_out():
    # The tests of the harnesses follow the first, and those of a stock host the others.
    elsewhere = {"evaluations", "install", "server"}
    assert {page.stem for page in ROOT.glob("docs/guides/*")} == {*GUIDES, *elsewhere}
