import asyncio
import shutil
import signal
import subprocess

import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.util import ComposeConfig
from inspect_ai.util._sandbox import self_check

from forkd import Sandbox, UsageError
from forkd.integrations.inspect import ForkdSandboxEnvironment as Provider, _define
from support import ROOT, eventually, run

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver
from inspect_ai.util import sandbox

@solver
def visit():
    async def solve(state, generate):
        {}
        return state
    return solve

@task
def example():
    samples = [Sample(w, target=w, files={{"/tmp/word": w + "!"}}) for w in ("one", "two")]
    # Without a usage, the mock model would download a tokenizer.
    reply = ModelOutput.from_content("mock", "hello").model_copy(update={{"usage": ModelUsage()}})
    model = get_model("mockllm/model", custom_outputs=lambda *_: reply.model_copy(deep=True))
    solvers = [generate(), visit()]
    return Task(samples, solver=solvers, scorer=includes(), model=model, sandbox="docker")
"""
SERVICES = """
services:
  agent: {build: ., image: small, command: sleep infinity, x-default: true}
  web: {image: small, command: httpd -f -h /tmp}
"""
EVAL = ["inspect", "eval", "task.py", "--sandbox=forkd", "--model=mockllm/model", "--display=plain"]


@pytest.fixture(scope="module")
def sandbox_env(module_daemon, tmp_path_factory):
    """Its user is not root, whom no permission would stop."""
    file = tmp_path_factory.mktemp("task") / "Dockerfile"
    file.write_text("FROM snapshot://python\nUSER user\nWORKDIR /home/user\n")
    environments = asyncio.run(Provider.sample_init("checks", str(file), {}))
    yield environments["default"]
    asyncio.run(Provider.sample_cleanup("checks", str(file), environments, False))


@pytest.fixture
def project(busybox, tmp_path):
    shutil.copy(busybox, tmp_path)
    install = 'RUN ["/bin/busybox", "--install", "-s", "/bin"]\nRUN mkdir -p /tmp'
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\nCOPY busybox /bin/\n{install}\n")
    (tmp_path / ".dockerignore").write_text("*\n!busybox\n")
    return tmp_path


def test_a_task_with_two_services(controller, project, harness_env):
    (project / "compose.yaml").write_text(SERVICES)
    solve = """await sandbox("web").write_file("/tmp/page", await sandbox().read_file("/tmp/word"))
        state.output.completion = (await sandbox().exec(["wget", "-qO-", "web/page"])).stdout"""
    (project / "task.py").write_text(TASK.format(solve))
    run(*EVAL, cwd=project, env=harness_env())
    [log] = map(read_eval_log, project.glob("logs/*"))
    assert log.status == "success", log.error
    assert [each.output.completion for each in log.samples] == ["one!", "two!"]
    assert controller.list_sandboxes() == []


def test_ctrl_c_leaves_no_sandbox(controller, project, harness_env):
    (project / "task.py").write_text(TASK.format('await sandbox().exec(["sleep", "999"])'))

    def sleepers():
        assert harness.poll() is None
        return [s for s in Sandbox.list() if "sleep 999" in [e.text for e in s.history()]]

    env = harness_env() | {"FORKD_PREEMPTIBLE": "1"}
    with subprocess.Popen(EVAL, cwd=project, env=env) as harness:
        try:
            eventually(lambda: len(sleepers()) == 2)
            assert [each.info().preemptible for each in sleepers()] == [True, True]
        finally:
            harness.send_signal(signal.SIGINT)
    assert controller.list_sandboxes() == []


def test_the_examples(controller, tmp_path, harness_env):
    shutil.copytree(ROOT / "python/examples/harnesses", tmp_path, dirs_exist_ok=True)
    tasks = ["grade_on_a_fork.py", "pause_while_thinking.py"]
    run("inspect", "eval", *tasks, *EVAL[-2:], cwd=tmp_path, env=harness_env())
    logs = sorted(map(read_eval_log, tmp_path.glob("logs/*")), key=lambda log: log.eval.task)
    assert [log.error for log in logs] == [None, None]
    [graded], [paused] = (log.samples for log in logs)
    assert graded.metadata == {"rewards": [0, 1, 1]}
    assert graded.output.completion.endswith("No such file or directory\nhello\n")
    assert paused.metadata == {"while_thinking": ["paused", "paused"]}
    assert "Running" in paused.output.completion
    assert controller.list_sandboxes() == []


def test_what_a_compose_file_asks_for(tmp_path):
    file = tmp_path / "task" / "compose.yaml"
    file.parent.mkdir()
    file.write_text(
        "services:\r\n  db: {image: '${SAMPLE_METADATA_DB}', mem_limit: 1.5gb}\r\n"
        "  default: {build: ../common, deploy: {resources: {limits: {memory: 512M, cpus: '0.5'}}}}",
        "utf-8-sig",
    )
    definition, services = _define(str(file), {"db": "redis", "answer": "42"})
    assert (services, definition.context) == (["default", "db"], tmp_path)
    assert (definition.memory_mib, definition.vcpus) == (2048, 1)
    assert definition.compose_env == {"SAMPLE_METADATA_DB": "redis"}
    config = ComposeConfig.model_validate({"services": {"a": {"image": "a", "x-default": True}}})
    assert _define(config, {})[1] == ["a"]
    for text, cause in [("services: {a: {}}", "x-default"), ("services: [", "not a Compose file")]:
        file.write_text(text)
        with pytest.raises(UsageError, match=cause):
            _define(str(file), {})


# Last, since the tests above want the daemon to themselves.
@pytest.mark.parametrize("name", self_check.__all__)
def test_inspects_own_check(name, sandbox_env):
    asyncio.run(getattr(self_check, name)(sandbox_env))
