import json
import os
from pathlib import Path

from support import run, run_python


def test_the_first_sandbox_on_another_cpu_remakes_the_default_snapshot(unused_data_directory):
    settings = unused_data_directory
    run("forkd", "setup", env={"PATH": os.environ["PATH"], **settings})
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
