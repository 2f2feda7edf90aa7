"""A job's episode: the model calls tools until it replies without a call, and is then judged."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium

from guessgym.calls import calls_of, tool_call, tool_result
from guessgym.errors import InputError
from guessgym.game import Game, Labels, Rows, TrainingDefaults
from guessgym.hashes import digest
from guessgym.importing import attribute_of, import_file, import_module
from guessgym.jobs.rewards import Attempt, Rewards
from guessgym.jobs.rows import is_hub_id, read_splits
from guessgym.jobs.tools import Outcome, Toolbox
from guessgym.origin import Origin
from guessgym.pool import EnvPool
from guessgym.task import SPLITS, Example, Messages
from guessgym.types import Case, Env, Episode, Reply, TrainerState

JOB = "job"  # its name among environments
_TRAINING_SETTINGS = {"format_warmup_steps": 0, "scale_rewards": "success", "max_steps": 40}
_TYPED_CALL = re.compile(r"\[?(\w+)\((.*)\)\]?", re.DOTALL)


def job_game(
    splits: Sequence[Sequence[Example]], toolbox: Toolbox, rewards: Rewards | None = None
) -> "JobGame":
    """Return the game of a job. An `Agent` plays one that has no rewards."""
    train, held_out = splits
    is_labelled = any(example.answer for example in train)
    return JobGame(
        envs=EnvPool(lambda split: _Conversation(toolbox)),
        origin=Origin(JOB),
        one_turn=not toolbox.schemas,
        tools=toolbox.schemas,
        format_metric="format_reward",
        rows=Rows(train, held_out),
        labels=Labels(lambda example: example.answer) if is_labelled else None,
        judge=partial(_judge, rewards),
        training=TrainingDefaults(settings=_TRAINING_SETTINGS),
        rewards=rewards,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class JobGame(Game):
    rows: Rows
    rewards: Rewards | None
    legal_replies: Sequence[str] | None = None  # an `Agent` may be given some

    def data_hash(self) -> str:
        return digest(
            [[[e.data.messages, e.data.columns] for e in self.rows.of(s)] for s in SPLITS]
        )

    def reset(self, env: Env, case: Case) -> tuple[Any, dict[str, Any]]:
        *before, last = self.example(case.split, case.position).data.messages
        prompt = [*before, last | {"content": case.text or last["content"]}]
        env.reset(options={"prompt": prompt, "max_turns": self.max_turns})
        return "", {"legal_replies": self.legal_replies}

    def step(self, env: Env, reply: Reply) -> Any:
        return env.step(reply)  # type: ignore[arg-type]

    def messages(self, env: Any, observation: Any, info: Mapping[str, Any]) -> Messages:
        return [*env.prompt, *env.completion()]

    def metrics(self, info: Mapping[str, Any], reward: float, turns: int) -> dict[str, float]:
        return {"success": 0.0, **info.get("metrics", {}), "turns": float(turns)}

    def typed(self, text: str) -> Reply:
        """A person calls a tool as `price(item="lamp")`, or with bare values in their order."""
        known = {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.tools}
        if not ((found := _TYPED_CALL.fullmatch(text.strip())) and found[1] in known):
            return Reply(text)
        names = list(known[found[1]]["properties"])
        try:
            parsed: Any = ast.parse(f"f({found[2]})", mode="eval").body
            arguments = dict(zip(names, map(ast.literal_eval, parsed.args), strict=False))
            arguments |= {each.arg: ast.literal_eval(each.value) for each in parsed.keywords}
        except (SyntaxError, ValueError, AttributeError):
            arguments = dict.fromkeys(names[:1], found[2])
        call = tool_call(0, 0, found[1], arguments)
        return Reply(text, message={"role": "assistant", "content": "", "tool_calls": [call]})

    def succeeds(self, case: Case, completion: Messages) -> bool:
        """Its tools are not run again."""
        attempt = Attempt(self.example(case.split, case.position), completion, [0])
        [verdict] = self.rewards.judge([attempt], _UNSTARTED) if self.rewards else [None]
        return not verdict or verdict.reward is None or bool(verdict.metrics["success"])


def _judge(
    rewards: Rewards | None, episodes: Sequence[Episode], state: TrainerState | None
) -> None:
    if not rewards:
        return
    talks: list[Any] = [episode.env for episode in episodes]
    attempts = [
        Attempt(e.example, t.completion(), t.ids) for e, t in zip(episodes, talks, strict=True)
    ]
    verdicts = rewards.judge(attempts, state)
    for episode, talk, verdict in zip(episodes, talks, verdicts, strict=True):
        outcomes: list[Outcome] = talk.outcomes
        whole = not (episode.truncated or episode.turns[-1].reply.cut_off)
        metrics = verdict.metrics | {
            "format_reward": float(whole and not any(o.malformed for o in outcomes))
        }
        if episode.tools:
            metrics |= {
                "tool_calls": len(outcomes),
                "tool_errors": sum(o.failed for o in outcomes),
            }
        guess = talk.completion()[-1]["content"].strip() if not episode.truncated else ""
        episode.info = {"metrics": metrics, "guess": guess, "extra": verdict.extra}
        episode.turns[-1] = episode.turns[-1]._replace(reward=verdict.reward or 0.0)
        episode.unscored = verdict.reward is None


class _Conversation(gymnasium.Env[str, Any]):
    """A step only begins its calls, so that those of all episodes wait side by side."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self.prompt: Messages = options["prompt"]
        self._max_turns: int = options["max_turns"]
        self.ids, self.outcomes, self._turns = list[int](), list[Outcome](), 0
        self._said: Messages = []
        self._running: list[tuple[dict[str, Any], Callable[[], Outcome]]] = []
        return "", {}

    def step(self, action: Reply) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._said.append(message := action.as_message())
        self.ids, self._turns = (
            self.ids + list(action.sampled[1] if action.sampled else ()),
            self._turns + 1,
        )
        if self._turns < self._max_turns:  # else nobody would read the results
            self._running = [(call, self._toolbox.begin(call)) for call in calls_of(message)]
        return "", 0.0, not calls_of(message), False, {}

    def completion(self) -> Messages:
        running, self._running = self._running, []
        for call, wait in running:
            self.outcomes.append(outcome := wait())
            self._said.append(tool_result(call, outcome.content))
        return self._said


_UNSTARTED = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)


def open_job(
    dataset: str,
    reward: str | None = None,
    eval_dataset: str | None = None,
    tools: str | None = None,
    prompt_column: str | None = None,
    reward_weights: Sequence[float] | None = None,
) -> JobGame:
    if not reward:
        raise InputError("--dataset needs --reward, as in --reward checks.py:correct.")
    modules: dict[str, Any] = {}  # so that the tools and rewards of one file share its state
    judges, reward = _functions(reward, "--reward", modules)
    functions, tools = _functions(tools or "", "--tools", modules)
    toolbox = Toolbox([function for _, function in functions])
    rewards = Rewards(judges, reward_weights, bool(functions))
    splits = read_splits(dataset, eval_dataset, prompt_column, rewards.needed_columns())
    _try_out(rewards, [*splits[0], *splits[1]][:3])
    tables = {"dataset": dataset, "eval_dataset": eval_dataset}
    files = {n: Path(t).expanduser().resolve() for n, t in tables.items() if t and not is_hub_id(t)}
    named = {
        "reward": reward,
        "tools": tools,
        "prompt_column": prompt_column,
        "reward_weights": reward_weights,
    }
    arguments = {
        n: v for n, v in (tables | {n: str(f) for n, f in files.items()} | named).items() if v
    }
    read = [*files.values(), *(Path(place) for place in modules if place.endswith(".py"))]
    return replace(job_game(splits, toolbox, rewards), origin=Origin(JOB, arguments, files=read))


def tools_named(names: str | None) -> list[Callable[..., Any]]:
    return [function for _, function in _functions(names or "", "--tools", {})[0]]


def _functions(names: str, flag: str, modules: dict[str, Any]) -> tuple[list[tuple[str, Any]], str]:
    """Also their names, as they hold from any folder. A bare name is of the file before it."""
    found, located, place = [], [], ""
    for written in filter(None, map(str.strip, names.split(","))):
        own, _, name = written.rpartition(":")
        if not (place := own or place) or not name.isidentifier():
            raise InputError(
                f"{flag} {written}: name the file and the function, as in file.py:name."
            )
        if place.endswith(".py"):
            place = str(Path(place).expanduser().resolve())
        if place not in modules:
            modules[place] = (
                import_file(Path(place)) if place.endswith(".py") else import_module(place)
            )
        file = Path(getattr(modules[place], "__file__", None) or "/")
        near = file.resolve().parent == Path.cwd()  # as a module, it is found only from this folder
        found.append((name, attribute_of(modules[place], name, place)))
        located.append(f"{file.resolve() if near else place}:{name}")
    return found, ",".join(located)


def _try_out(rewards: Rewards, examples: Sequence[Example]) -> None:
    """For what they return. A function that raises on a made-up reply may still suit a model's."""
    replies = ([{"role": "assistant", "content": example.answer or "0"}] for example in examples)
    try:
        rewards.judge(
            [Attempt(*pair, [0]) for pair in zip(examples, replies, strict=True)], _UNSTARTED
        )
    except InputError as error:
        error.__notes__ = []
        raise
    except Exception:
        return
