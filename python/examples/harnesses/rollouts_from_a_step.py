"""A Harbor agent that fails once, and restarts a group of rollouts from the step that went wrong.

PYTHONPATH=. harbor run --path TASK --agent rollouts_from_a_step:Retrying \\
    --env forkd.integrations.harbor:ForkdEnvironment
"""

from harbor.agents.base import BaseAgent
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext

from forkd import AsyncSandbox
from forkd.integrations.harbor import ForkdEnvironment

# What a policy might do: one trajectory, and other choices for its second step.
TRAJECTORY = ["cd /tmp; n=6", "n=$((n + 7))", "echo $n >answer"]
OTHER_CHOICES = ["n=$((n - 7))", "n=$((n * 7))", "n=67"]


class Retrying(BaseAgent):
    @staticmethod
    def name() -> str:
        return "retrying"

    def version(self) -> str:
        return "1"

    async def setup(self, environment: BaseEnvironment) -> None:
        assert isinstance(environment, ForkdEnvironment)
        await environment.sandbox.update(checkpoints=True)

    async def run(
        self, instruction: str, environment: BaseEnvironment, context: AgentContext
    ) -> None:
        assert isinstance(environment, ForkdEnvironment)
        trial = environment.sandbox
        for command in TRAJECTORY:
            await trial.shell().run(command)
        mistake = (await trial.history())[-2]

        async with trial.fork(len(OTHER_CHOICES), at=mistake) as group:
            choice_of = {each.id: choice for each, choice in zip(group, OTHER_CHOICES, strict=True)}

            async def roll_out(child: AsyncSandbox) -> bool:
                for command in [choice_of[child.id], *TRAJECTORY[2:]]:
                    await child.shell().run(command)
                return await child.files.read("/tmp/answer") == "42\n"

            rewards = await group.map(roll_out)
            context.metadata = {"rewards": rewards}
            await trial.adopt(group[rewards.index(True)])
