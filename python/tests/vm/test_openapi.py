import os
import re
import sys
from pathlib import Path

import pytest

from forkd import Sandbox
from support import run

HOOKS = Path(__file__).with_name("schemathesis_hooks.py")
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance"
)
# These would wait for ever on a real sandbox, rightly find no server in it, or end it for the rest.
NEED_A_MISSING_SANDBOX = "watch|proxy|kill-sandbox|update-sandbox|restart|remove-file|move-file"


@pytest.mark.slow
def test_random_requests_get_no_5xx_and_only_documented_replies(tenants_daemon, tmp_path):
    admin = tenants_daemon
    # With no quota for a VM at first, since each build that is accepted boots one.
    quota = {"max_sandboxes": 1, "max_memory_mib": 64, "max_disk_mib": 256}
    token = admin.create_tenant("small", **quota)["token"]

    def tested_operations(*options):
        done = run(
            *(Path(sys.executable).with_name("schemathesis"), "run"),
            *(f"{admin.base_url}/openapi.json", "--header", f"Authorization: Bearer {token}"),
            *("--checks", CHECKS, "--phases", "coverage,fuzzing", "--max-examples", "3"),
            *("--seed", "1", "--generation-database", "none", "--request-timeout", "120"),
            *("--suppress-health-check", "all", *options),
            env=os.environ | {"SCHEMATHESIS_HOOKS": str(HOOKS)},
            cwd=tmp_path,
        )
        print(done.stdout[done.stdout.rindex("SUMMARY") :])
        selected, tested = re.search(r"Selected: (\d+)/\d+\s+Tested: (\d+)", done.stdout).groups()
        assert selected == tested
        return int(tested)

    all_operations = tested_operations()
    admin.update_tenant("small", max_memory_mib=512)
    sandbox = Sandbox(url=admin.base_url, token=token, keep=True)
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.id" = "{sandbox.id}"\n')
    aimed = ("--include-path-regex", "/sandboxes/.id", "--exclude-operation-id-regex")
    assert 0 < tested_operations(*aimed, NEED_A_MISSING_SANDBOX) < all_operations
    assert sandbox.eval("1 + 1") == "2"
