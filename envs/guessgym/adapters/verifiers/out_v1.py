"""A task as a verifiers 0.4 taskset that runs in process, with no sandbox and no tools."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import verifiers.v1 as vf
from pydantic import create_model

from guessgym.registry import load_task, task_class
from guessgym.replies import with_reasoning
from guessgym.task import Example, Task


@cache
def _task(task_id: str, arguments: str) -> Task[Any]:
    return load_task(task_id, json.loads(arguments))


class GuessData(vf.TaskData):
    """Enough to find the example again in a worker process."""

    task_id: str
    arguments: str
    split: str
    position: int
    level: str
    answer: str


class GuessTask(vf.Task[GuessData]):
    def _locate(self) -> tuple[Task[Any], Example]:
        task = _task(self.data.task_id, self.data.arguments)
        return task, task.examples(self.data.split)[self.data.position]

    @vf.reward
    async def guessgym_score(self, trace: vf.Trace) -> dict[str, float]:
        # Weights depend on the arguments, so the rewards are recorded here and none is returned.
        task, example = self._locate()
        *earlier, last = _replies(trace) or [""]
        metrics = task.score(task.after(example, earlier), last).metrics
        trace.record_metrics(metrics)
        for name, weight in task.weights.items():
            trace.record_reward(name, metrics[name], weight)
        return {}

    async def validate(self, runtime: Any) -> bool:
        task, example = self._locate()
        return task.score(example, task.gold_reply(example)).metrics[task.success_metric] == 1


class LocalEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())


class LocalEnv(vf.Env[LocalEnvConfig]):
    async def run(self, task: Any, agents: Any) -> None:
        own, example = task._locate()
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated and (
                going_on := own.follow_up(example, _replies(interaction.trace)[-1])
            ):
                example, observation = going_on
                segment = await interaction.turn(observation)


def _replies(trace: Any) -> list[str]:
    return [with_reasoning(m.content, m.reasoning_content) for m in trace.assistant_messages]


@cache
def taskset_class(task_id: str) -> type:
    own_fields = task_class(task_id).config_class.model_fields
    # verifiers keeps `system_prompt` for itself, as the path of a file.
    fields = {n: f for n, f in own_fields.items() if n not in vf.TasksetConfig.model_fields}
    definitions: dict[str, Any] = {name: (f.annotation, f) for name, f in fields.items()}
    config_class = create_model(
        "GuessTasksetConfig", __base__=vf.TasksetConfig, split=(str, "eval"), **definitions
    )

    class GuessTaskset(vf.Taskset[GuessTask, config_class]):
        def load(self) -> Iterator[GuessTask]:
            values = self.config.model_dump(mode="json", include=set(fields), exclude_unset=True)
            arguments = json.dumps(values)
            task = _task(task_id, arguments)
            for position, example in enumerate(task.examples(self.config.split)):
                chat = task.messages(example)
                turns = {turn["role"]: turn["content"] for turn in chat}
                data = GuessData(
                    id=example.id,
                    prompt=chat if task.shows_photos else turns["user"],
                    system_prompt=turns.get("system"),
                    task_id=task_id,
                    arguments=arguments,
                    split=self.config.split,
                    position=position,
                    level=example.level,
                    answer=example.answer,
                )
                yield GuessTask(data, self.config.task)

    return GuessTaskset
