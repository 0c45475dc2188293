import asyncio

from forkd import AsyncSandbox, Sandbox, _leases
from support import PATIENCE_SECS, eventually, run_python


def next_renewal(daemon):
    return sorted(daemon.renewals.get(timeout=PATIENCE_SECS))


def is_renewing(daemon):
    return daemon.url in str(list(_leases._holder_of))


def test_one_renewer_holds_what_is_owned_until_it_is_gone(daemon):
    first = Sandbox()
    kept, forks = Sandbox(keep=True), first.fork(2, lease_secs=0.1)
    Sandbox.connect("sb-other")
    assert [request.body.get("lease_secs") for request in daemon.requests[:3]] == [30, None, 0.1]
    assert next_renewal(daemon) == ["sb-0", "sb-2", "sb-3"]

    first.keep()
    daemon.gone.add("sb-2")
    while next_renewal(daemon) != ["sb-3"]:
        pass
    assert is_renewing(daemon)
    forks.kill()
    eventually(lambda: not is_renewing(daemon))
    assert kept.id not in daemon.killed()


def test_a_blocked_loop_does_not_starve_the_renewer(daemon):
    async def main():
        async with AsyncSandbox(lease_secs=0.1):
            return [next_renewal(daemon) for _ in range(2)]

    assert asyncio.run(main()) == [["sb-0"]] * 2


def test_a_forked_process_renews_and_kills_only_its_own(daemon):
    program = """
import os, sys, forkd
forkd.Sandbox(lease_secs=3600)
if os.fork() == 0:
    forkd.Sandbox(lease_secs=0.1)
    print(forkd.Controller().list_sandboxes())
    sys.exit()
os.wait()
"""
    daemon.script += [daemon.usual_answer] * 2 + [lambda _: (200, next_renewal(daemon))]
    assert run_python("-c", program).stdout == "['sb-1']\n"
    deletes = [request.path for request in daemon.requests if request.method == "DELETE"]
    assert deletes == ["/v1/sandboxes/sb-1", "/v1/sandboxes/sb-0"]
