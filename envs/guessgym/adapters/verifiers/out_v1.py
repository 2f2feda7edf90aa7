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
    """Return the task with these arguments, which are JSON. A process loads it only once."""
    return load_task(task_id, json.loads(arguments))


class GuessData(vf.TaskData):
    """This is enough to find an example again in a worker process."""

    task_id: str
    arguments: str  # As JSON.
    split: str
    position: int
    level: str
    answer: str


class GuessTask(vf.Task[GuessData]):
    """What verifiers calls a task is one of our examples."""

    def locate(self) -> tuple[Task[Any], Example]:
        """Return our task, and the example of it that this stands for."""
        task = _task(self.data.task_id, self.data.arguments)
        return task, task.examples(self.data.split)[self.data.position]

    @vf.reward
    async def guessgym_score(self, trace: vf.Trace) -> dict[str, float]:
        """Score the last reply."""
        task, example = self.locate()
        *earlier, last = _replies(trace) or [""]
        metrics = task.score(task.after(example, earlier), last).metrics
        trace.record_metrics(metrics)
        # Weights depend on the arguments, so the rewards are recorded here and none is returned.
        for name, weight in task.weights.items():
            trace.record_reward(name, metrics[name], weight)
        return {}

    async def validate(self, runtime: object) -> bool:
        """Say whether the gold reply succeeds, for `vf-validate`."""
        task, example = self.locate()
        score = task.score(example, task.gold_reply(example))
        return score.metrics[task.success_metric] == 1


class LocalEnvConfig(vf.EnvConfig):
    """Its agent runs on this host, where verifiers' default is a remote sandbox."""

    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())


class LocalEnv(vf.Env[LocalEnvConfig]):
    """Our task takes the user's turns."""

    async def run(self, task: GuessTask, agents: vf.Agents) -> None:
        """Ask the agent, and ask again for as long as our task follows its reply up."""
        our_task, example = task.locate()
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated:
                reply = _replies(interaction.trace)[-1]
                follow_up = our_task.follow_up(example, reply)
                if not follow_up:
                    break
                example, observation = follow_up
                segment = await interaction.turn(observation)


def _replies(trace: vf.Trace) -> list[str]:
    """Return what the model said in each turn, with its reasoning."""
    return [
        with_reasoning(message.content, message.reasoning_content)
        for message in trace.assistant_messages
    ]


@cache
def taskset_class(task_id: str) -> type:
    """Return the task's taskset, whose config has the task's arguments and a `split`."""
    # verifiers keeps `system_prompt` for itself, as the path of a file.
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in task_class(task_id).config_class.model_fields.items()
        if name not in vf.TasksetConfig.model_fields
    }
    # `vf-eval` gives only an id, and must get the eval split. A trainer has to ask for train.
    config_class = create_model(
        "GuessTasksetConfig", __base__=vf.TasksetConfig, split=(str, "eval"), **fields
    )

    class GuessTaskset(vf.Taskset[GuessTask, config_class]):
        """The examples of one split."""

        def load(self) -> Iterator[GuessTask]:
            """Yield a task for each example."""
            given = self.config.model_dump(mode="json", include=set(fields), exclude_unset=True)
            for data in _examples_as_data(task_id, json.dumps(given), self.config.split):
                yield GuessTask(data, self.config.task)

    return GuessTaskset


def _examples_as_data(task_id: str, arguments: str, split: str) -> Iterator[GuessData]:
    task = _task(task_id, arguments)
    for position, example in enumerate(task.examples(split)):
        chat = task.messages(example)
        said_by = {message["role"]: message["content"] for message in chat}
        yield GuessData(
            id=example.id,
            prompt=chat if task.shows_photos else said_by["user"],
            system_prompt=said_by.get("system"),
            task_id=task_id,
            arguments=arguments,
            split=split,
            position=position,
            level=example.level,
            answer=example.answer,
        )
