"""A job as a game: each row is a prompt, the model may call tools, and rewards judge the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from guessgym.calls import calls_of, shown
from guessgym.data.hub import is_hub_id
from guessgym.errors import InputError
from guessgym.game import Game, Labels, ReplyForm, Rows, TrainingDefaults
from guessgym.hashes import digest
from guessgym.jobs.answers import as_taught_json, reward_for
from guessgym.jobs.checks import BEFORE_TRAINING, MADE_UP_IDS, check_job, start_session
from guessgym.jobs.conversation import Conversation
from guessgym.jobs.examples import Reading
from guessgym.jobs.names import NameLoader
from guessgym.jobs.question import system_message_of, with_system_message
from guessgym.jobs.rows import read_splits
from guessgym.jobs.typed_calls import typed_call
from guessgym.origin import Origin
from guessgym.pool import EnvPool
from guessgym.rewards.exact import ExactReward
from guessgym.rewards.functions import own_reward
from guessgym.rewards.json_fields import JsonReward
from guessgym.rewards.reward import AnswerReward, Attempt, Reward
from guessgym.rewards.weighted import Rewards
from guessgym.task import SPLITS, Example, Messages
from guessgym.tools.fitting import Schema
from guessgym.tools.toolbox import TOOL_TIMEOUT, GivenTool, Toolbox
from guessgym.types import Case, Env, Episode, Info, Reply, ToolSchema, TrainerState

JOB = "job"  # its name among environments
_TRAINING_SETTINGS = {
    "format_warmup_steps": 0,
    "scale_rewards": "success",
    "max_steps": 40,
    "learning_rate": 5e-4,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class JobGame(Game):
    """Its envs are conversations, and a batch of them is scored at once."""

    rows: Rows
    toolbox: Toolbox
    rewards: Rewards | None
    runs_tools: bool = False  # If not, an episode ends at its first reply.
    chosen_reward: str | None = None  # It followed from the answers, since none was named.
    system_prompt: str = ""  # for rows that have no system message
    legal_replies: Sequence[str] | None = None  # an `Agent` may be given some

    @cached_property
    def system_messages(self) -> set[str | None]:
        """Return the system messages that episodes begin with, and None if some have none."""
        examples = [*self.rows.train, *self.rows.eval]
        return {system_message_of(self.prompt_of(example)) for example in examples}

    @property
    def shared_system_message(self) -> str | None:
        """Return the system message that all rows have, or else the one that is given."""
        if len(self.system_messages) == 1:
            [only] = self.system_messages
            return only
        return self.system_prompt or None

    @property
    def schema(self) -> Schema | None:
        """Return the JSON Schema of the replies, if there is one."""
        return self.reply_form.schema if self.reply_form else None

    @property
    def wants_json(self) -> bool:
        """Return whether a reply is JSON, in which spaces and the order of keys are free."""
        return _wants_json(self.rewards.parts if self.rewards else [], self.schema)

    def prompt_of(self, example: Example) -> Messages:
        """Return the example's prompt, with the system message that it is shown with."""
        return with_system_message(example.data.prompt, self.system_prompt)

    def tools_of(self, example: Example) -> Sequence[ToolSchema]:
        """Return the example's own tools, or else the job's."""
        return example.data.tools or self.toolbox.schemas

    def data_hash(self) -> str:
        """Return a hash of every row's prompt and columns."""
        splits = [self.rows.of(split) for split in SPLITS]
        return digest([[[row.data.messages, row.data.columns] for row in rows] for rows in splits])

    def reset(self, env: Env, case: Case) -> tuple[object, dict[str, Any]]:
        """Start the episode's tools, and give the conversation its prompt."""
        example = self.example(case.split, case.position)
        session = start_session(self.toolbox, example)
        *before, last = self.prompt_of(example)
        text = (case.text or last["content"]) + session.observation
        prompt = [*before, last | {"content": text}]
        env.reset(options={"prompt": prompt, "session": session, "max_turns": self.max_turns})
        return "", {"legal_replies": self.legal_replies, "tools": self.tools_of(example)}

    def tools_in(self, info: Info) -> Sequence[ToolSchema]:
        """Return the tools of the episode that began with `info`."""
        return cast(Sequence[ToolSchema], info["tools"])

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
        examples = [*self.rows.train, *self.rows.eval]
        call = typed_call(text, [tool for each in examples for tool in self.tools_of(each)])
        if call is None:
            return Reply(text)
        return Reply(text, message={"role": "assistant", "content": "", "tool_calls": [call]})

    def succeeds(self, case: Case, completion: Messages) -> bool:
        """Return whether a demo passes. Its calls are run only to rebuild a class's state."""
        if not self.rewards:
            return True
        example = self.example(case.split, case.position)
        session = start_session(self.toolbox, example)
        if self.toolbox.environment_class:
            calls = [call for message in completion for call in calls_of(message)]
            methods = self.toolbox.environment_class.tool_names
            session.run([call for call in calls if call["function"]["name"] in methods])
        attempt = Attempt(example, completion, MADE_UP_IDS, session.environment)
        [verdict] = self.rewards.judge([attempt], BEFORE_TRAINING)
        return verdict.reward is None or bool(verdict.metrics["success"])

    def close(self) -> None:
        """Close the envs, and stop the processes of tools and rewards."""
        super().close()
        self.toolbox.close()
        if self.rewards:
            self.rewards.close()


def job_game(
    splits: Sequence[Sequence[Example]],
    toolbox: Toolbox,
    rewards: Rewards | None = None,
    reply_form: ReplyForm | None = None,
) -> JobGame:
    """Return the game of a job. An `Agent` plays one that has no rewards."""
    train, held_out = splits
    examples = [*train, *held_out]
    parts = rewards.parts if rewards else []
    runs_tools = toolbox.has_code and all(part.runs_tools for part in parts)
    has_tools = bool(toolbox.schemas) or any(example.data.tools for example in examples)
    return JobGame(
        envs=EnvPool(lambda split: cast(Env, Conversation(runs_tools))),
        origin=Origin(JOB),
        one_turn=not has_tools,
        tools=_tools_of_all(examples, toolbox),
        format_metric="format_reward",
        rows=Rows(train, held_out),
        labels=_labels(train, parts, reply_form),
        judge=partial(_judge, rewards),
        reply_form=reply_form,
        training=TrainingDefaults(settings=_TRAINING_SETTINGS),
        toolbox=toolbox,
        rewards=rewards,
        runs_tools=runs_tools,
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
    system_prompt: str | None = None,
    schema: str | None = None,
    grammar: str | None = None,
) -> JobGame:
    """Open a job from the values of its flags, and refuse what would fail later."""
    loader = NameLoader(encoding)
    system_text, system_prompt = loader.system_prompt(system_prompt or "")
    reply_form, form_argument = _reply_form(loader, schema, grammar)
    chosen_reward = None
    with ExitStack() as on_error:
        given_tools, tools = loader.tools(tools or "")
        toolbox = Toolbox(given_tools, TOOL_TIMEOUT if tool_timeout is None else tool_timeout)
        on_error.callback(toolbox.close)
        named_rewards, reward = loader.rewards(reward or "", toolbox, judge_model, judge_base_url)
        rewards = _weighted(named_rewards, reward_weights, toolbox)
        if rewards:
            on_error.callback(rewards.close)
        needed = rewards.needed_columns() if rewards else {}
        reading = _reading(toolbox, rewards, reply_form)
        splits = read_splits(dataset, eval_dataset, prompt_column, needed, encoding, reading)
        examples = [*splits[0], *splits[1]]
        if not rewards:
            rewards = Rewards([reward_for(examples, reading.schema)], [1.0])
            chosen_reward = rewards.parts[0].name
        check_job(examples, toolbox, rewards)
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
        "system_prompt": system_prompt,
        **form_argument,
    }
    tables = []
    for name, table in (("dataset", dataset), ("eval_dataset", eval_dataset)):
        if table and not is_hub_id(table):
            tables.append(Path(table).expanduser().resolve())
            arguments[name] = str(tables[-1])
    given = {name: value for name, value in arguments.items() if value}
    origin = Origin(JOB, given, files=[*tables, *loader.files])
    game = job_game(splits, toolbox, rewards, reply_form)
    system_text = system_text or game.system_prompt
    return replace(game, origin=origin, chosen_reward=chosen_reward, system_prompt=system_text)


def tools_named(names: str | None) -> list[GivenTool]:
    """Load what `--tools` names, in the form that `Toolbox` takes."""
    tools, _ = NameLoader().tools(names or "")
    return tools


def _reply_form(
    loader: NameLoader, schema: str | None, grammar: str | None
) -> tuple[ReplyForm | None, dict[str, str]]:
    """Return the form that `--schema` or `--grammar` gives, and the argument that names it."""
    if schema and grammar:
        raise InputError("Give either --schema or --grammar, not both.")
    if schema:
        json_schema, located = loader.schema(schema)
        return ReplyForm(schema=json_schema), {"schema": located}
    if grammar:
        text, located = loader.text_file(grammar)
        return ReplyForm(grammar=text), {"grammar": located}
    return None, {}


def _weighted(
    named: list[Reward], weights: Sequence[float] | None, toolbox: Toolbox
) -> Rewards | None:
    """Join the named rewards. As in TRL, a class's `get_reward` follows them, with weight 1."""
    if weights is not None and len(weights) != len(named):
        raise InputError(f"--reward_weights has {len(weights)} weights for {len(named)} functions.")
    parts = list(named)
    all_weights = list(weights or [1.0] * len(named))
    if toolbox.environment_class and toolbox.environment_class.has_reward:
        parts.append(own_reward(toolbox.environment_class.name))
        all_weights.append(1.0)
    return Rewards(parts, all_weights) if parts else None


def _reading(toolbox: Toolbox, rewards: Rewards | None, reply_form: ReplyForm | None) -> Reading:
    schema = reply_form.schema if reply_form else None
    if not rewards:
        return Reading(toolbox.schemas, schema, has_reward=False, needs_answers=True)
    return Reading(
        toolbox.schemas,
        schema,
        needs_answers=all(isinstance(part, AnswerReward) for part in rewards.parts),
        runs_tools=toolbox.has_code and rewards.lets_tools_run,
    )


def _labels(
    train: Sequence[Example], parts: Sequence[Reward], reply_form: ReplyForm | None
) -> Labels | None:
    """Return the gold replies, if rows have answers and a model should reply with just those."""
    answered = [example for example in train if example.answer]
    if not answered or any(calls_of(each.data.completion[-1]) for each in answered):
        return None
    if not all(part.answer_is_reply(example) for part in parts for example in answered):
        return None
    schema = reply_form.schema if reply_form else None
    if _wants_json(parts, schema):
        return Labels(lambda example: as_taught_json(example.answer, schema))
    return Labels(lambda example: example.answer)


def _wants_json(parts: Sequence[Reward], schema: Schema | None) -> bool:
    if any(isinstance(part, ExactReward) for part in parts):
        return False  # It counts every space of the answer.
    return schema is not None or any(isinstance(part, JsonReward) for part in parts)


def _tools_of_all(examples: Sequence[Example], toolbox: Toolbox) -> Sequence[ToolSchema]:
    """Return the tools that all examples have, or none if they differ."""
    if not examples:
        return toolbox.schemas
    first, *others = [example.data.tools or toolbox.schemas for example in examples]
    return first if all(tools == first for tools in others) else ()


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
