"""Refusing, when a job is opened, what would otherwise fail in the middle of a run."""

from collections.abc import Sequence
from types import SimpleNamespace

from guessgym.errors import InputError, unknown
from guessgym.rewards.functions import FunctionReward
from guessgym.rewards.reward import Attempt, Batch
from guessgym.rewards.weighted import Rewards
from guessgym.task import Example
from guessgym.tools.protocol import name_of
from guessgym.tools.toolbox import Session, Toolbox

BEFORE_TRAINING = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)  # as `trainer_state`
MADE_UP_IDS = [0]  # for a completion that no model wrote
_ROWS_TRIED = 3


def start_session(toolbox: Toolbox, example: Example) -> Session:
    """Start an episode's tools. As in TRL, the row's `prompt` is its chat."""
    row = {**example.data.columns, "prompt": example.data.prompt}
    return toolbox.start_episode(row, example.data.tools)


def check_job(examples: Sequence[Example], toolbox: Toolbox, rewards: Rewards) -> None:
    """Refuse rows that the tools or rewards cannot use, and functions that return nonsense."""
    _check_columns_of_class(examples[0], toolbox)
    if rewards.lets_tools_run and toolbox.has_code:
        _check_own_tools_can_run(examples, toolbox)
    attempts = []
    for example in examples[:_ROWS_TRIED]:
        completion = [{"role": "assistant", "content": example.answer or "0"}]
        environment = start_session(toolbox, example).environment
        attempts.append(Attempt(example, completion, MADE_UP_IDS, environment))
    for part in rewards.parts:
        part.check_job(examples, toolbox.schemas)
        if isinstance(part, FunctionReward):
            _try_out(part, attempts)


def _check_columns_of_class(example: Example, toolbox: Toolbox) -> None:
    if not toolbox.environment_class:
        return
    for column in toolbox.environment_class.needed_columns:
        if column not in example.data.columns:
            raise InputError(
                f"{toolbox.environment_class.name}.reset cannot be called. "
                f"{unknown('column', column, example.data.columns)}"
            )


def _check_own_tools_can_run(examples: Sequence[Example], toolbox: Toolbox) -> None:
    runnable = [name_of(schema) for schema in toolbox.schemas]
    for example in examples:
        for name in map(name_of, example.data.tools):
            if name not in runnable:
                raise InputError(
                    f"{example.where}: --tools has no code for one of the row's tools. "
                    f"{unknown('tool', name, runnable)}"
                )


def _try_out(function: FunctionReward, attempts: Sequence[Attempt]) -> None:
    """Call a reward function on made-up replies, to see what it returns."""
    try:
        wait = function.begin(Batch(attempts, BEFORE_TRAINING))
        wait()
    except InputError as error:
        error.__notes__ = []  # they speak of a running environment
        raise
    except Exception:
        return  # a function that fails on a made-up reply may still suit a model's
