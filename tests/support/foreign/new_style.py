"""Someone else's verifiers 0.4 environment."""

import contextlib
import os

import verifiers.v1 as vf
from openai import AsyncOpenAI

__all__ = ["SayEnv", "SayTaskset"]


class SayData(vf.TaskData):
    answer: str
    kind: str


class SayTask(vf.Task[SayData]):
    @vf.reward
    async def said_it(self, trace: vf.Trace) -> float:
        if self.data.kind == "raising":
            raise ZeroDivisionError("the reward broke")
        return float(trace.assistant_messages[-1].content == self.data.answer)


class BoxedTask(SayTask):
    NEEDS_CONTAINER = True


class RunsInMetric(SayTask):
    @vf.metric
    async def runs(self, trace: vf.Trace, runtime) -> float:
        await runtime.run(["sh", "-c", trace.assistant_messages[-1].content], {})
        return 0.0


class RunsInFinalize(SayTask):
    async def finalize(self, *given, **named):
        runtime = named.get("runtime") or given[-1]
        await runtime.run(["sh", "-c", "touch ~/ran"], {})


class Judged(SayTask):
    @vf.reward
    async def judged(self, trace: vf.Trace) -> float:
        client = AsyncOpenAI(base_url=os.environ["JUDGE_URL"], api_key="none")
        with contextlib.suppress(Exception):
            await client.chat.completions.create(model="judge", messages=[])
        return 0.0


class Memory(vf.State):
    asked: int = 0


class Numbers(vf.Toolset[vf.ToolsetConfig, Memory]):
    TOOL_PREFIX = None

    @vf.tool
    def double(self, number: int) -> int:
        """Doubles."""
        self.state.asked += 1
        return 2 * number


class CallingTask(vf.Task[SayData, Memory]):
    @classmethod
    def toolsets(cls, config):
        return [Numbers(vf.ToolsetConfig())]

    @vf.reward
    async def said_it(self, trace: vf.Trace) -> float:
        doubled = str(2 * int(self.data.answer))
        return float(trace.state.asked == 1 and trace.assistant_messages[-1].content == doubled)


KINDS = {
    "tools": CallingTask,
    "boxed": BoxedTask,
    "metric": RunsInMetric,
    "finalize": RunsInFinalize,
    "judge": Judged,
}


class SayConfig(vf.TasksetConfig):
    kind: str = "single"
    judge_url: str = ""


class SayTaskset(vf.Taskset[SayTask, SayConfig]):
    def load(self):
        kind = self.config.kind
        for n in range(20):
            data = SayData(prompt=f"Say {n}", system_prompt="Obey.", answer=str(n), kind=kind)
            yield KINDS.get(kind, SayTask)(data, self.config.task)


class SayEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class SayEnv(vf.Env[SayEnvConfig]):
    async def run(self, task, agents):
        for _ in range(2 if task.data.kind == "attempts" else 1):
            async with agents.agent.interaction(task) as interaction:
                await interaction.turn()
                for _ in range({"multi": 1, "long": 19}.get(task.data.kind, 0)):
                    await interaction.turn("Again.")
