"""The problems of someone else's verifiers 0.4 environment.

Its defaults would start a remote sandbox, give the model a shell and call Prime's endpoint. Here
it runs in process with a harness that only chats, and its model is a server of ours on loopback.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import CodeType
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.mcp import Toolset
from verifiers.v1.runtimes.subprocess import SubprocessRuntime
from verifiers.v1.utils import loaders

from guessgym.adapters.verifiers import guard, harness
from guessgym.adapters.verifiers.bridge import Problem
from guessgym.adapters.verifiers.host import Host
from guessgym.errors import InputError
from guessgym.origin import Arguments
from guessgym.secrets import masked

_HARNESS = "guessgym_chat_harness"
_LOCAL_AGENT = {
    "harness": {"id": _HARNESS},
    "runtime": {"type": "subprocess"},
    "model": None,
    "client": None,
}
_RUNTIME_METHODS = ("run", "run_background", "open_process", "write")
_SPLITS_FOR_SCORING = ("test", "eval", "val", "dev")  # Their names begin with one of these.
_MOST_ENDLESS_TASKS = 10_000  # So many are taken from a taskset that never ends.

sys.modules[_HARNESS] = harness  # verifiers finds a harness by the name of a top-level module.


def load_problems(
    env_id: str, for_split: Mapping[str, Arguments]
) -> tuple[list[Problem], list[Problem]]:
    """Return the problems of train and of eval. The latter are empty if the env has none."""
    train_arguments = _with_train_split(env_id, for_split["train"])
    train = _problems(env_id, train_arguments)
    if for_split["eval"] == train_arguments:
        return train, []
    return train, _problems(env_id, for_split["eval"])


def _with_train_split(env_id: str, arguments: Arguments) -> Arguments:
    """Name the train split wherever the taskset's default is a split meant for scoring."""
    result = dict(arguments)
    for name, value in _config(env_id, arguments).taskset.model_dump().items():
        is_default_split = name.endswith("split") and name not in arguments
        if is_default_split and str(value).startswith(_SPLITS_FOR_SCORING):
            result[name] = "train"
    return result


def _config(env_id: str, arguments: Arguments, **agents: Mapping[str, Any]) -> vf.EnvConfig:
    """Return the env's config, given its taskset's arguments and the settings of its agents."""
    try:
        loaders.taskset_class(env_id)
        return loaders.resolve_env_config({"taskset": {**arguments, "id": env_id}, **agents})
    except ValidationError as error:
        # Its own message quotes the values, which may be keys.
        faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
        cause = "; ".join(faults)
    except (ModuleNotFoundError, AttributeError, TypeError) as error:
        cause = " ".join(str(error).split())
    raise InputError(f"verifiers/{env_id}: {masked(cause)}")


def _problems(env_id: str, arguments: Arguments) -> list[Problem]:
    """Load the env, refuse it if it needs what it does not get here, and begin to serve it."""
    env = _load_locally(env_id, arguments)
    taskset = env.taskset
    tasks = list(taskset if taskset.bounded else taskset.take(_MOST_ENDLESS_TASKS))

    shared_toolsets = taskset.toolsets(taskset.config)
    if not all(map(_is_plain, shared_toolsets)):
        raise guard.refusal(env_id, guard.REMOTE_TOOLS)
    taskset.toolsets = lambda config: []  # verifiers would serve them over MCP.
    for task in tasks:
        need = _need(task, arguments)
        if need:
            raise guard.refusal(env_id, need)
    for method in _RUNTIME_METHODS:
        guard.watch(SubprocessRuntime, method, guard.sandbox_need)

    host = Host(env_id, arguments, env, shared_toolsets)
    return [
        Problem(
            content=task.hash,
            fields=task.data.model_dump(mode="json"),
            answer=str(getattr(task.data, "answer", "") or ""),
            run=partial(host.run, task),
        )
        for task in tasks
    ]


def _load_locally(env_id: str, arguments: Arguments) -> vf.Env:
    """Load the env with our harness in place of its one agent's."""
    config = _config(env_id, arguments)
    agents = agent_config_fields(config)
    if len(agents) != 1:
        raise guard.refusal(env_id, f"several agents ({', '.join(agents)})")
    [(name, agent)] = agents.items()

    # An env that asks for no harness gets verifiers' shell, but does not depend on it.
    asks_for_a_harness = agent.harness or loaders.default_harness_id(env_id) != "bash"
    if asks_for_a_harness:
        own_harness = loaders.harness_class(config.agent_harnesses()[name].id)
        if own_harness.EXECUTES_CODE or own_harness.NEEDS_CONTAINER:
            raise guard.refusal(env_id, "a sandbox for its harness")
    return loaders.load_environment(_config(env_id, arguments, **{name: dict(_LOCAL_AGENT)}))


def _need(task: vf.Task, arguments: Arguments) -> str | None:
    """Return what the task needs and does not get here, if there is anything."""
    if task.NEEDS_CONTAINER or task.data.image:
        return "a sandbox"
    if not all(map(_is_plain, type(task).toolsets(task.config))):
        return guard.REMOTE_TOOLS
    hooks = [task.setup, task.finalize, *task.hooks("metric"), *task.hooks("reward")]
    if any(map(_uses_runtime, hooks)):
        return guard.SANDBOX
    for judge in task.config.judges:
        need = guard.judge_need(judge, arguments)
        if need:
            return need
    return None


def _is_plain(toolset: Toolset) -> bool:
    """Say whether the tools are plain methods, which can be called in this process."""
    config = toolset.config
    if config.url or getattr(config, "colocated", False) or config.runtime.type != "subprocess":
        return False
    return type(toolset).register is Toolset.register


def _uses_runtime(hook: Callable[..., object]) -> bool:
    """Say whether a hook reads its `runtime`. Many only take it, as their base class does."""
    code = getattr(inspect.unwrap(hook), "__code__", None)
    return code is not None and _loads_variable(code, "runtime")


@cache
def _loads_variable(code: CodeType, name: str) -> bool:
    return any(
        instruction.opname.startswith("LOAD_FAST") and instruction.argval == name
        for instruction in dis.get_instructions(code)
    )
