import pytest

from forkd import Controller, UsageError

BRANCH = "POST /v1/sandboxes/s/branch"


@pytest.mark.parametrize(
    ("call", "route", "body"),
    [
        (lambda c: c.list_snapshots(), "GET /v1/snapshots", None),
        (lambda c: c.delete_snapshot("a/b?c"), "DELETE /v1/snapshots/a%2Fb%3Fc", None),
        (lambda c: c.list_snapshots({"a": "b&"}), "GET /v1/snapshots?label=a%3Db%26", None),
        (lambda c: c.delete_snapshot("t", force=True), "DELETE /v1/snapshots/t?force=true", None),
        (
            lambda c: c.delete_snapshots({"a": "b"}, cascade=True),
            "DELETE /v1/snapshots?label=a%3Db&cascade=true",
            None,
        ),
        (
            lambda c: c.create_snapshot("t", from_="u"),
            "POST /v1/snapshots",
            {"tag": "t", "from": "u"},
        ),
        (lambda c: c.create_snapshot("t", vcpus=2), "POST /v1/snapshots", {"tag": "t", "vcpus": 2}),
        (
            lambda c: c.spawn_sandboxes("t", 2, True, 256),
            "POST /v1/sandboxes",
            {"snapshot_tag": "t", "n": 2, "per_child_netns": True, "memory_limit_mib": 256},
        ),
        (lambda c: c.list_sandboxes(), "GET /v1/sandboxes", None),
        (lambda c: c.get_sandbox("s"), "GET /v1/sandboxes/s", None),
        (lambda c: c.kill_sandbox("s"), "DELETE /v1/sandboxes/s", None),
        (lambda c: c.ping_sandbox("s"), "POST /v1/sandboxes/s/ping", None),
        (
            lambda c: c.exec_command("s", ["ls"], 5, cwd="/"),
            "POST /v1/sandboxes/s/exec",
            {"args": ["ls"], "timeout_secs": 5, "cwd": "/"},
        ),
        (
            lambda c: c.eval_code("s", "1"),
            "POST /v1/sandboxes/s/eval",
            {"code": "1", "timeout_secs": 30},
        ),
        (lambda c: c.capacity(), "GET /v1/capacity", None),
        (lambda c: c.get_tenant("t"), "GET /v1/tenants/t", None),
        (
            lambda c: c.update_tenant("t", max_cpu=None, max_sandboxes=0),
            "PATCH /v1/tenants/t",
            {"max_sandboxes": 0, "unlimited": ["max_cpu"]},
        ),
        (lambda c: c.issue_token("t"), "POST /v1/tenants/t/tokens", {"revoke_others": False}),
        (lambda c: c.share_snapshot("t"), "PATCH /v1/snapshots/t", {"shared": True}),
        (lambda c: c.branch_sandbox("s"), BRANCH, {}),
        (lambda c: c.branch_sandbox("s", "t", True), BRANCH, {"tag": "t", "diff": True}),
        (
            lambda c: c.branch_sandbox("s", diff=True, mode="live", wait=False),
            BRANCH,
            {"mode": "live", "wait": False},
        ),
    ],
)
def test_each_method_calls_its_route(daemon, call, route, body):
    call(Controller())
    [request] = daemon.requests
    assert (f"{request.method} {request.path}", request.body) == (route, body)


def test_a_string_is_not_split_into_letters(daemon):
    with pytest.raises(UsageError, match="list of arguments"):
        Controller().exec_command("s", "ls")


def test_no_labels_do_not_delete_everything(daemon):
    with pytest.raises(UsageError, match="every snapshot"):
        Controller().delete_snapshots({})


def test_its_attributes_can_be_read_and_changed(daemon, start_mock):
    controller, other = Controller(), start_mock()
    assert (controller.base_url, controller.token) == (daemon.url, "from-the-variable")
    assert controller.timeout == 60
    controller.timeout, controller.token, controller.base_url = 5, "new", other.url + "/"
    controller.list_snapshots()
    assert other.requests[0].headers["Authorization"] == "Bearer new"
    assert (controller.base_url, controller.timeout) == (other.url, 5)
