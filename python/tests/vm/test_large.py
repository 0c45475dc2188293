import json
import os
from pathlib import Path

import pytest

from support import ROOT, run_python


@pytest.mark.slow
@pytest.mark.parametrize("flavour", ["sync", "async"])
def test_a_gibibyte_passes_and_nothing_grows(daemon, tmp_path, flavour):
    daemon.list_sandboxes()
    pid = json.loads(Path(os.environ["FORKD_DATA_DIR"], "daemon.json").read_text())["pid"]
    path = os.pathsep.join([str(ROOT / "python"), str(ROOT / "python/tests")])
    program = Path(__file__).with_name("large_transfers.py")
    grown_mib = json.loads(run_python(program, flavour, tmp_path, str(pid), PYTHONPATH=path).stdout)
    print(grown_mib)
    assert max(grown_mib["client"], grown_mib["daemon"]) < 64
