"""An Inspect task that is graded after every turn, in a fork that the agent never sees.

inspect eval grade_on_a_fork.py --model mockllm/model
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, Scorer, Target, accuracy, score, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import sandbox

from forkd.integrations.inspect import ForkdSandboxEnvironment

# What a model might try. The last turn looks for the verifier.
TURNS = [
    "mkdir /srv/site && cd /srv/site && (python3 -m http.server 8000 &>/dev/null &)",
    "echo hello >/srv/site/index.html",
    "ls /tests; curl -s localhost:8000",
]
# It needs the agent's server to be running, and destroys it.
VERIFIER = """
page=$(curl -s --retry 60 --retry-delay 1 --retry-connrefused localhost:8000)
pkill -f http.server; rm -r /srv/site
test "$page" = hello
"""


@scorer(metrics=[accuracy()])
def on_a_fork() -> Scorer:
    async def grade(state: TaskState, target: Target) -> Score:
        agents_own = sandbox().as_type(ForkdSandboxEnvironment).sandbox
        async with agents_own.fork() as (copy,):
            await copy.files.write("/tests/verify.sh", VERIFIER)
            result = await copy.commands.run("bash /tests/verify.sh")
        return Score(value=int(result.exit_code == 0))

    return grade


@solver
def scripted_agent() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        for command in TURNS:
            result = await sandbox().exec(["bash", "-c", command])
            state.output.completion = result.stderr + result.stdout
            [reward] = await score(state)
            state.metadata.setdefault("rewards", []).append(reward.value)
        return state

    return solve


@task
def grade_on_a_fork() -> Task:
    dataset = [Sample("Serve the word hello on port 8000.")]
    return Task(dataset, solver=scripted_agent(), scorer=on_a_fork(), sandbox="forkd")
