import json
from pathlib import Path

import pytest

from support import run_python


@pytest.mark.slow
def test_the_first_sandbox_on_another_cpu_remakes_the_default_snapshot(prepared_data_directory):
    settings = prepared_data_directory
    [path] = Path(settings["FORKD_DATA_DIR"]).glob("snapshots/*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["hypervisor"]["cpu"] = "Another CPU"
    path.write_text(json.dumps(manifest))

    program = "import forkd; print(forkd.Sandbox().eval('6 * 7'))"
    first, second = (
        run_python("-c", program, FORKD_URL="", FORKD_TOKEN="", **settings) for _ in range(2)
    )
    assert (first.stdout, second.stdout) == ("42\n", "42\n")
    assert "forkd: remaking python" in first.stderr
    assert "remaking" not in second.stderr
