"""The clients, unchanged, against the three nodes of `make cluster`."""

import os
import sys
from pathlib import Path

import pytest

from support import ROOT, run


@pytest.mark.usefixtures("assets")
@pytest.mark.slow
def test_thirty_children_spread_and_are_driven_through_any_node(tmp_path):
    if not Path(os.environ.get("FORKD_TEST_CLUSTER", "/nowhere"), "kube-apiserver").exists():
        end = pytest.fail if os.environ.get("CI") else pytest.skip
        end("!!! NOT TESTED: a cluster needs micromamba, mamba or conda on PATH !!!")
    script = 'eval "$(forkd e2b env)"; "$0" "$1"; exit 7'
    scenario = Path(__file__).with_name("cluster_scenario.py")
    env = os.environ | {"PYTHONPATH": str(ROOT / "python"), "TMPDIR": str(tmp_path)}
    command = [ROOT / "build/forkd-cluster", "sh", "-ec", script, sys.executable, scenario]
    done = run(*command, env=env, check=False)
    assert (done.returncode, done.stdout) == (7, "done\n"), done.stderr
    assert list(tmp_path.glob("forkd-cluster-*")) == []
