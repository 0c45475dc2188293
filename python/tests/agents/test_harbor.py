import asyncio
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from forkd.integrations.harbor import ForkdEnvironment
from support import eventually, run

ENV = "--env=forkd.integrations.harbor:ForkdEnvironment"
DOCKERFILE = """FROM base
RUN chmod 777 /tmp
USER app
ENTRYPOINT ["sh", "-c", "echo 2 >/tmp/half; exec \\"$@\\"", "-"]"""
COMPOSE = """services:
  main: {depends_on: [web]}
  web: {image: base, command: sh -c 'echo 42 >/tmp/index.html; httpd -f -h /tmp'}"""
# For each kind: what [environment] says, the files of environment/, and the solution.
TASKS = {
    "image": (
        'docker_image = "base"\nworkdir = "/app"\nnetwork_mode = "no-network"',
        {"question": "42"},
        "cat question >/tmp/answer",
    ),
    "dockerfile": (
        'env = {HALF = "4"}',
        {"Dockerfile": DOCKERFILE},
        "echo $HALF$(cat /tmp/half) >/tmp/answer",
    ),
    "compose": (
        "",
        {"Dockerfile": "FROM base", "docker-compose.yaml": COMPOSE},
        "wget -qO /tmp/answer web",
    ),
}
VERIFY = "cat /tmp/answer | grep -cx 42 >/logs/verifier/reward.txt"


@pytest.fixture
def harbor(controller, small_image, harness_env, tmp_path):
    """Writes a task, and returns the arguments of subprocess that run it."""

    def prepare(settings, environment, solution, *flags):
        files = {f"environment/{name}": text for name, text in environment.items()} | {
            "task.toml": f"[environment]\nmemory_mb = 256\nbuild_timeout_sec = 1800\n{settings}",
            "instruction.md": "Write the answer to /tmp/answer.",
            "solution/solve.sh": f"#!/bin/sh\n{solution}",
            "tests/test.sh": f"#!/bin/sh\n{VERIFY}",
        }
        for name, text in files.items():
            (tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "task" / name).write_text(text + "\n")
        stand_ins = json.dumps({"base": f"oci-layout://{small_image}"})
        command = ["harbor", "run", "--path=task", ENV, f"--ek=build_contexts={stand_ins}", *flags]
        return command, {"cwd": tmp_path, "env": harness_env()}

    yield prepare
    assert controller.list_sandboxes() == []


def rewards(job):
    trials = [json.loads(each.read_text()) for each in job.glob("*/result.json")]
    assert [each["exception_info"] for each in trials] == [None] * len(trials)
    return [each["verifier_result"]["rewards"]["reward"] for each in trials]


@pytest.mark.parametrize("kind", TASKS)
def test_the_oracle_is_rewarded_and_doing_nothing_is_not(kind, harbor, tmp_path):
    for agent, reward in ("oracle", 1), ("nop", 0):
        command, where = harbor(*TASKS[kind], f"--agent={agent}", f"--job-name={agent}")
        run(*command, **where)
        assert rewards(tmp_path / "jobs" / agent) == [reward]


def test_attempts_share_one_build(harbor, tmp_path):
    dockerfile = {"Dockerfile": "FROM base\nRUN cat /proc/sys/kernel/random/uuid >/built"}
    solution = "cat /built; test -e /tmp/answer || echo 42 >/tmp/answer"
    command, where = harbor(
        "", dockerfile, solution, "-k8", "-n8", "--agent=oracle", "--job-name=a"
    )
    audit = Path(os.environ["FORKD_DATA_DIR"], "audit.log")
    known = len(audit.read_text())
    run(*command, **where)
    assert rewards(tmp_path / "jobs/a") == [1] * 8
    assert len({each.read_text() for each in tmp_path.glob("jobs/a/*/agent/oracle.txt")}) == 1
    assert audit.read_text()[known:].count('"POST","route":"/v1/snapshots"') == 1


@pytest.mark.parametrize("during", ["build", "trial"])
def test_ctrl_c_leaves_nothing(during, harbor, controller):
    dockerfile = {"Dockerfile": "FROM base" + "\nRUN sleep 999" * (during == "build")}
    command, where = harbor("", dockerfile, "sleep 999", "-k2", "--agent=oracle")

    def building():
        return [each for each in controller.list_snapshots() if each["status"] != "ready"]

    with subprocess.Popen(command, **where) as harness:
        try:
            eventually(building if during == "build" else controller.list_sandboxes)
        finally:
            harness.send_signal(signal.SIGINT)
    assert building() == []


def test_the_example_of_rollouts_from_a_step(harbor, tmp_path):
    agent = "--agent=rollouts_from_a_step:Retrying"
    command, where = harbor('docker_image = "base"', {"empty": ""}, "", agent, "--job-name=a")
    run(*command, **where)
    assert rewards(tmp_path / "jobs/a") == [1]
    [trial] = [json.loads(each.read_text()) for each in tmp_path.glob("jobs/a/*/result.json")]
    assert trial["agent_result"]["metadata"] == {"rewards": [False, True, False]}


def test_sizes_and_network_rules_that_change(controller, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM snapshot://python\n")
    allowed = NetworkPolicy(network_mode="allowlist", allowed_hosts=["*.a.test", "203.0.113.0/24"])
    config = EnvironmentConfig(cpus=2, memory_mb=320)
    paths = TrialPaths(tmp_path / "c")
    trial = ForkdEnvironment(
        tmp_path, "a", "b", paths, config, network_policy=allowed, preemptible=True
    )

    async def main():
        await trial.start(force_build=False)
        info = await trial.sandbox.info()
        assert info.preemptible
        assert (info.vcpus, info.memory_mib, info.network) == (
            2,
            320,
            {"allow": allowed.allowed_hosts},
        )
        for mode, policy in ("no-network", {"allow": []}), ("public", {}):
            await trial.set_network_policy(NetworkPolicy(network_mode=mode))
            assert ((await trial.sandbox.info()).network or {}) == policy
        await trial.stop(delete=False)

    asyncio.run(main())
    [kept] = controller.list_sandboxes()
    controller.kill_sandbox(kept["id"])
    assert kept["state"] == "paused"
