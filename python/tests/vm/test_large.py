import json
import os
from pathlib import Path

import pytest

from support import ROOT, run_python

MAX_GROWTH_MIB = 24
# A side that kept a third of it would fail. The variable is for measuring with more.
SIZE_MIB = os.environ.get("FORKD_TEST_LARGE_MIB", str(3 * MAX_GROWTH_MIB))


@pytest.mark.slow
@pytest.mark.parametrize("flavour", ["sync", "async"])
def test_much_data_passes_and_nothing_grows(daemon, tmp_path, flavour):
    daemon.list_sandboxes()
    pid = json.loads(Path(os.environ["FORKD_DATA_DIR"], "daemon.json").read_text())["pid"]
    path = os.pathsep.join([str(ROOT / "python"), str(ROOT / "python/tests")])
    program = Path(__file__).with_name("large_transfers.py")
    variables = {"PYTHONPATH": path, "FORKD_TEST_LARGE_MIB": SIZE_MIB}
    grown_mib = json.loads(run_python(program, flavour, tmp_path, str(pid), **variables).stdout)
    print(grown_mib)
    assert max(grown_mib["client"], grown_mib["daemon"]) < MAX_GROWTH_MIB
