"""A job as a game: each row is a prompt, the model may call tools, and rewards judge the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from guessgym.calls import calls_of, shown
from guessgym.errors import InputError, unknown
from guessgym.game import Game, Labels, Rows, TrainingDefaults
from guessgym.hashes import digest
from guessgym.jobs.conversation import Conversation
from guessgym.jobs.names import NameLoader
from guessgym.jobs.rows import is_hub_id, read_splits
from guessgym.jobs.typed_calls import typed_call
from guessgym.origin import Origin
from guessgym.pool import EnvPool
from guessgym.rewards.functions import FunctionReward, own_reward
from guessgym.rewards.reward import Attempt, Batch, Reward
from guessgym.rewards.weighted import Rewards
from guessgym.task import SPLITS, Example, Messages
from guessgym.tools.toolbox import TOOL_TIMEOUT, GivenTool, Session, Toolbox
from guessgym.types import Case, Env, Episode, Info, Reply, TrainerState

JOB = "job"  # its name among environments
_TRAINING_SETTINGS = {"format_warmup_steps": 0, "scale_rewards": "success", "max_steps": 40}
_BEFORE_TRAINING = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)  # as `trainer_state`
_MADE_UP_IDS = [0]  # for a completion that no model wrote
_ROWS_TRIED = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class JobGame(Game):
    """Its envs are conversations, and a batch of them is scored at once."""

    rows: Rows
    toolbox: Toolbox
    rewards: Rewards | None
    system_prompt: str = ""  # for rows that have no system message
    legal_replies: Sequence[str] | None = None  # an `Agent` may be given some

    def data_hash(self) -> str:
        """Return a hash of every row's prompt and columns."""
        splits = [self.rows.of(split) for split in SPLITS]
        return digest([[[row.data.messages, row.data.columns] for row in rows] for rows in splits])

    def reset(self, env: Env, case: Case) -> tuple[object, dict[str, Any]]:
        """Start the episode's tools, and give the conversation its prompt."""
        example = self.example(case.split, case.position)
        session = _start_session(self.toolbox, example)
        *before, last = example.data.messages
        text = (case.text or last["content"]) + session.observation
        prompt = [*before, last | {"content": text}]
        if self.system_prompt and prompt[0]["role"] not in ("system", "developer"):
            prompt.insert(0, {"role": "system", "content": self.system_prompt})
        env.reset(options={"prompt": prompt, "session": session, "max_turns": self.max_turns})
        return "", {"legal_replies": self.legal_replies}

    def step(self, env: Env, reply: Reply) -> object:
        """Give the conversation the whole reply, with its calls."""
        return cast(Conversation, env).step(reply)

    def messages(self, env: Env, observation: object, info: Info) -> Messages:
        """Return the chat so far. This waits for the results of running calls."""
        conversation = cast(Conversation, env)
        return [*conversation.prompt, *conversation.completion()]

    def metrics(self, info: Info, reward: float, turns: int) -> dict[str, float]:
        """Return the metrics that the judge left in `info`."""
        return {"success": 0.0, **info.get("metrics", {}), "turns": float(turns)}

    def typed(self, text: str) -> Reply:
        """Return a person's reply, which is a call if it reads like `price(item="lamp")`."""
        call = typed_call(text, self.tools)
        if call is None:
            return Reply(text)
        return Reply(text, message={"role": "assistant", "content": "", "tool_calls": [call]})

    def succeeds(self, case: Case, completion: Messages) -> bool:
        """Return whether a demo passes. Its calls are run only to rebuild a class's state."""
        if not self.rewards:
            return True
        example = self.example(case.split, case.position)
        session = _start_session(self.toolbox, example)
        if self.toolbox.environment_class:
            calls = [call for message in completion for call in calls_of(message)]
            methods = self.toolbox.environment_class.tool_names
            session.run([call for call in calls if call["function"]["name"] in methods])
        attempt = Attempt(example, completion, _MADE_UP_IDS, session.environment)
        [verdict] = self.rewards.judge([attempt], _BEFORE_TRAINING)
        return verdict.reward is None or bool(verdict.metrics["success"])

    def close(self) -> None:
        """Close the envs, and stop the processes of tools and rewards."""
        super().close()
        self.toolbox.close()
        if self.rewards:
            self.rewards.close()


def job_game(
    splits: Sequence[Sequence[Example]], toolbox: Toolbox, rewards: Rewards | None = None
) -> JobGame:
    """Return the game of a job. An `Agent` plays one that has no rewards."""
    train, held_out = splits
    parts = rewards.parts if rewards else []
    runs_tools = toolbox.can_run and all(part.runs_tools for part in parts)
    return JobGame(
        envs=EnvPool(lambda split: cast(Env, Conversation(runs_tools))),
        origin=Origin(JOB),
        one_turn=not toolbox.schemas,
        tools=toolbox.schemas,
        format_metric="format_reward",
        rows=Rows(train, held_out),
        labels=Labels(lambda example: example.answer) if _has_gold_replies(train, parts) else None,
        judge=partial(_judge, rewards),
        training=TrainingDefaults(settings=_TRAINING_SETTINGS),
        toolbox=toolbox,
        rewards=rewards,
        system_prompt="\n\n".join(part.system_prompt for part in parts if part.system_prompt),
    )


def open_job(
    dataset: str,
    reward: str | None = None,
    eval_dataset: str | None = None,
    tools: str | None = None,
    prompt_column: str | None = None,
    reward_weights: Sequence[float] | None = None,
    tool_timeout: float | None = None,
    judge_model: str | None = None,
    judge_base_url: str | None = None,
    encoding: str | None = None,
) -> JobGame:
    """Open a job from the values of its flags, and refuse what would fail later."""
    loader = NameLoader(encoding)
    with ExitStack() as on_error:
        given_tools, tools = loader.tools(tools or "")
        toolbox = Toolbox(given_tools, TOOL_TIMEOUT if tool_timeout is None else tool_timeout)
        on_error.callback(toolbox.close)
        named_rewards, reward = loader.rewards(reward or "", toolbox, judge_model, judge_base_url)
        rewards = _weighted(named_rewards, reward_weights, toolbox)
        on_error.callback(rewards.close)
        needed = rewards.needed_columns()
        splits = read_splits(dataset, eval_dataset, prompt_column, needed, encoding)
        _check_job([*splits[0], *splits[1]], toolbox, rewards)
        on_error.pop_all()

    arguments = {
        "dataset": dataset,
        "eval_dataset": eval_dataset,
        "reward": reward,
        "tools": tools,
        "prompt_column": prompt_column,
        "reward_weights": reward_weights,
        "tool_timeout": tool_timeout,
        "judge_model": judge_model,
        "judge_base_url": judge_base_url,
        "encoding": encoding,
    }
    tables = []
    for name, table in (("dataset", dataset), ("eval_dataset", eval_dataset)):
        if table and not is_hub_id(table):
            tables.append(Path(table).expanduser().resolve())
            arguments[name] = str(tables[-1])
    given = {name: value for name, value in arguments.items() if value}
    origin = Origin(JOB, given, files=[*tables, *loader.files])
    return replace(job_game(splits, toolbox, rewards), origin=origin)


def tools_named(names: str | None) -> list[GivenTool]:
    """Load what `--tools` names, in the form that `Toolbox` takes."""
    tools, _ = NameLoader().tools(names or "")
    return tools


def _weighted(named: list[Reward], weights: Sequence[float] | None, toolbox: Toolbox) -> Rewards:
    """Join the named rewards. As in TRL, a class's `get_reward` follows them, with weight 1."""
    if weights is not None and len(weights) != len(named):
        raise InputError(f"--reward_weights has {len(weights)} weights for {len(named)} functions.")
    parts = list(named)
    all_weights = list(weights or [1.0] * len(named))
    if toolbox.environment_class and toolbox.environment_class.has_reward:
        parts.append(own_reward(toolbox.environment_class.name))
        all_weights.append(1.0)
    if not parts:
        raise InputError("--dataset needs --reward, as in --reward exact or checks.py:correct.")
    return Rewards(parts, all_weights)


def _check_job(examples: Sequence[Example], toolbox: Toolbox, rewards: Rewards) -> None:
    """Refuse rows that the tools or rewards cannot use, and functions that return nonsense."""
    if toolbox.environment_class:
        columns = examples[0].data.columns
        for column in toolbox.environment_class.needed_columns:
            if column not in columns:
                raise InputError(
                    f"{toolbox.environment_class.name}.reset cannot be called. "
                    f"{unknown('column', column, columns)}"
                )
    attempts = []
    for example in examples[:_ROWS_TRIED]:
        completion = [{"role": "assistant", "content": example.answer or "0"}]
        environment = _start_session(toolbox, example).environment
        attempts.append(Attempt(example, completion, _MADE_UP_IDS, environment))
    for part in rewards.parts:
        part.check_job(examples, toolbox.schemas)
        if isinstance(part, FunctionReward):
            _try_out(part, attempts)


def _try_out(function: FunctionReward, attempts: Sequence[Attempt]) -> None:
    """Call a reward function on made-up replies, to see what it returns."""
    try:
        wait = function.begin(Batch(attempts, _BEFORE_TRAINING))
        wait()
    except InputError as error:
        error.__notes__ = []  # they speak of a running environment
        raise
    except Exception:
        return  # a function that fails on a made-up reply may still suit a model's


def _has_gold_replies(train: Sequence[Example], parts: Sequence[Reward]) -> bool:
    """Return whether rows have answers, and a model should reply with just those."""
    answered = [example for example in train if example.answer]
    if not answered:
        return False
    return all(part.answer_is_reply(example) for part in parts for example in answered)


def _start_session(toolbox: Toolbox, example: Example) -> Session:
    """Start an episode's tools. As in TRL, the row's `prompt` is its chat."""
    return toolbox.start_episode({**example.data.columns, "prompt": example.data.messages})


def _judge(
    rewards: Rewards | None, episodes: Sequence[Episode], trainer_state: TrainerState | None
) -> None:
    """Give each episode its reward, on its last turn, and its metrics."""
    if not rewards:
        return
    attempts = [_attempt_of(episode) for episode in episodes]
    verdicts = rewards.judge(attempts, trainer_state)
    for episode, attempt, verdict in zip(episodes, attempts, verdicts, strict=True):
        episode.info = {
            "metrics": verdict.metrics | _conduct_metrics(episode),
            "guess": "" if episode.truncated else shown(attempt.completion[-1]).strip(),
            "extra": verdict.extra,
        }
        episode.turns[-1] = episode.turns[-1]._replace(reward=verdict.reward or 0.0)
        episode.unscored = verdict.reward is None


def _attempt_of(episode: Episode) -> Attempt:
    conversation = cast(Conversation, episode.env)
    environment = conversation.session.environment
    return Attempt(episode.example, conversation.completion(), conversation.token_ids, environment)


def _conduct_metrics(episode: Episode) -> dict[str, float]:
    """Return the metrics of how an episode went, whatever its reward."""
    outcomes = cast(Conversation, episode.env).outcomes
    ended_by_itself = not episode.truncated and not episode.turns[-1].reply.cut_off
    well_formed = not any(outcome.malformed for outcome in outcomes)
    metrics = {"format_reward": float(ended_by_itself and well_formed)}
    if episode.tools:
        metrics["tool_calls"] = len(outcomes)
        metrics["tool_errors"] = len([outcome for outcome in outcomes if outcome.failed])
    return metrics
