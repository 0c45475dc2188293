"""An Inspect task whose sandbox holds no memory while the model thinks.

inspect eval pause_while_thinking.py
"""

import asyncio

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import sandbox

from forkd.integrations.inspect import ForkdSandboxEnvironment


async def think(*_: object) -> ModelOutput:
    """It stands in for a model."""
    await asyncio.sleep(1)
    reply = ModelOutput.from_content("mock", "Let me look.")
    reply.usage = ModelUsage()
    return reply


@solver
def pausing_agent() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        machine = sandbox().as_type(ForkdSandboxEnvironment).sandbox
        shell = machine.shell()
        await shell.run("sleep infinity &")
        for _ in range(2):
            await machine.pause()
            state = await generate(state)
            state.metadata.setdefault("while_thinking", []).append((await machine.info()).state)
            # The next call wakes it, with its shell and its processes.
            state.output.completion = (await shell.run("jobs")).stdout
        return state

    return solve


@task
def pause_while_thinking() -> Task:
    dataset = [Sample("Is the job still there?", target="Running")]
    model = get_model("mockllm/model", custom_outputs=think)
    return Task(dataset, solver=pausing_agent(), scorer=includes(), model=model, sandbox="forkd")
