"""Runs every Python block of the README and the docs, as it stands."""

import pytest

from support import ROOT, python_blocks, run_python

# These need servers on a network of their own, and so are run by cmd/forkd/e2e.
ELSEWHERE = {"network.md", "secrets.md"}

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    if page.name not in ELSEWHERE
    for number, block in enumerate(python_blocks(page), 1)
}


@pytest.mark.usefixtures("e2b_daemon")
@pytest.mark.parametrize("name", BLOCKS)
def test_a_documented_example_runs_cleanly(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(BLOCKS[name])
    assert run_python("-W", "error::DeprecationWarning", "example.py").stderr == ""
