from concurrent.futures import ThreadPoolExecutor

import pytest

import forkd
from forkd import Controller, Sandbox
from support import eventually


@pytest.mark.slow
def test_a_tenant_works_within_its_quota(tenants_daemon):
    admin = tenants_daemon
    created = admin.create_tenant("acme", max_sandboxes=1, max_cpu=4)
    where = {"url": admin.base_url, "token": created["token"]}
    tenant = Controller(admin.base_url, created["token"])

    with Sandbox(**where) as sandbox:
        assert sandbox.info().tenant == "acme"
        assert tenant.capacity()["tenant"]["free_sandboxes"] == 0
        with pytest.raises(forkd.OverQuotaError, match="max_sandboxes"):
            sandbox.fork(1)
        sandbox.pause()
        with Sandbox(**where), pytest.raises(forkd.OverQuotaError, match="after waiting"):
            sandbox.resume(wait_secs=0.01)

    def rollout(number):
        with Sandbox(wait_secs=600, **where) as child:
            return child.eval(f"{number} * 2")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rollout, range(4))) == ["0", "2", "4", "6"]

    assert admin.set_pool_size("python", 1)["size"] == 1
    eventually(lambda: admin.list_pools() == [{"tag": "python", "size": 1, "ready": 1}])
    with Sandbox(**where) as sandbox:
        assert (sandbox.info().pooled, sandbox.info().tenant) == (True, "acme")

    updated = admin.update_tenant("acme", max_sandboxes=None)
    assert ("max_sandboxes" in updated, updated["max_cpu"]) == (False, 4)
    admin.revoke_token("acme", created["tokens"][0]["id"])
    with pytest.raises(forkd.UnauthorizedError):
        tenant.list_sandboxes()
    admin.delete_tenant("acme")
    assert admin.list_tenants() == []
