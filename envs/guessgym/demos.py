"""Worked examples for any environment, from chats, a table or a saved evaluation."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from guessgym.calls import Message, calls_of, read_chat
from guessgym.data.chats.cells import as_context
from guessgym.data.chats.turns import answering_turns, warn_of_invented
from guessgym.data.copies import SYSTEM_ROLES, chat_fingerprint, fingerprint
from guessgym.data.tables import read_table
from guessgym.errors import InputError, first_few, warn
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.game import Game
from guessgym.jobs.answers import REPLY_REWARDS, as_taught_json, misfit_of_reply
from guessgym.jobs.game import JobGame
from guessgym.jobs.question import system_message_of, with_system_message
from guessgym.jobs.written import CHAT_COLUMNS, PROMPT_COLUMNS, WrittenRow
from guessgym.play import openings
from guessgym.replies import split_reasoning
from guessgym.rewards.calls import NO_CALLS, CallsReward
from guessgym.rollouts import scripted
from guessgym.task import SPLITS, Example, Messages, Task, fingerprints_of, text_of
from guessgym.tools.fitting import Schema, check_calls, misfit_of_calls, with_fitted_calls
from guessgym.types import Case, ToolSchema

_CASES_COMPARED = 200  # Of each split, where only playing a case shows its prompt.
_SLOT = "\ue000"  # It stands for the text in a task's prompt.


class Demo(NamedTuple):
    """A chat in which the assistant does what the policy should learn."""

    where: str  # The file and line, for messages.
    prompt: Messages
    completion: Messages  # The assistant's turns in it are imitated.
    judged: bool = False  # The env has already found it to succeed.
    tools: Sequence[ToolSchema] = ()
    fingerprints: frozenset[str] = frozenset()  # Of all the prompts that it answers.

    @property
    def messages(self) -> Messages:
        """Return the whole chat."""
        return [*self.prompt, *self.completion]


def read_demos(path: str, game: Game, encoding: str | None = None) -> list[Demo]:
    """Return the demos in a file or a saved evaluation, less those of a held-out prompt."""
    prompts = _Prompts(game)
    lessons = _Lessons(game)
    held_out = []
    failing = []
    other_system = []
    for demo in _demos_in(path, game, list(prompts.tools.values()), encoding):
        if prompts.is_held_out(demo):
            held_out.append(demo.where)
            continue
        demo = demo._replace(fingerprints=prompts.fingerprints(demo))
        own_system = system_message_of(demo.prompt)
        match = prompts.find(demo, "train") if game.has_examples else None
        if match:
            case, prompt_length = match
            if not demo.judged and not _succeeds(game, case, demo.messages[prompt_length:]):
                failing.append(demo.where)
            demo = _in_prompt_of(case, demo, prompt_length, game)
        elif isinstance(game, JobGame):
            demo = _with_system_message_of(game, demo)
        if own_system not in (None, system_message_of(demo.prompt)):
            other_system.append(demo.where)
        lessons.add(demo)

    _warn_of_held_out(held_out)
    if failing:
        warn(f"{len(failing)} demos fail by the reward, but are taught: {first_few(failing, 3)}.")
    if other_system:
        warn(
            f"{len(other_system)} demos are taught without their own system message, which "
            f"episodes would not have: {first_few(other_system, 3)}."
        )
    demos = lessons.finish()
    if not demos:
        advice = " Make them with `guessgym eval --split train`." if _is_evaluation(path) else ""
        raise InputError(f"{path}: no demo is left that succeeds and is not held out.{advice}")
    return demos


def with_system_prompt_of_demos(path: str, game: Game, encoding: str | None = None) -> Game:
    """Return a job that has no system message with the one that all these demos have, if any."""
    if not isinstance(game, JobGame) or game.system_messages != {None}:
        return game
    demos = _demos_in(path, game, game.tools, encoding)
    texts = {system_message_of(demo.prompt) for demo in demos}
    text = texts.pop() if len(texts) == 1 else None
    if not text:
        return game
    origin = replace(game.origin, arguments={**game.origin.arguments, "system_prompt": text})
    return replace(game, system_prompt=text, origin=origin)


def demos_of_rows(game: Game) -> list[Demo]:
    """Return the demos that the train rows are themselves, which may be none."""
    if game.task and game.task.shows_its_work:
        return [_of_gold_reply(game.task, example) for example in game.task.examples("train")]
    if not isinstance(game, JobGame):
        return []
    lessons = _Lessons(game)
    for position, example in enumerate(game.rows.train):
        if not _is_own_demo(example, game):
            continue
        if game.toolbox.environment_class:  # Its `reset` may add to the prompt.
            prompt = openings(game, [Case("train", position)])[0].messages
        else:
            prompt = game.prompt_of(example)
        demo = Demo(
            example.where,
            prompt,
            list(example.data.completion),
            tools=game.tools_of(example),
            fingerprints=frozenset(fingerprints_of(example)),
        )
        lessons.add(demo)
    return lessons.finish()


def without_held_back(demos: Sequence[Demo], held_back: Collection[str]) -> list[Demo]:
    """Return the demos that have none of these fingerprints, which are of rows held back."""
    kept = [demo for demo in demos if demo.fingerprints.isdisjoint(held_back)]
    _warn_of_held_out([demo.where for demo in demos if not demo.fingerprints.isdisjoint(held_back)])
    if demos and not kept:
        raise InputError("Every demo is of a row that is held back. Lower --validation_size.")
    return kept


def _of_gold_reply(task: Task[Any], example: Example) -> Demo:
    return Demo(
        example.where or example.id,
        task.messages(example),
        [{"role": "assistant", "content": task.gold_reply(example)}],
        fingerprints=frozenset(fingerprints_of(example)),
    )


def _warn_of_held_out(places: Sequence[str]) -> None:
    if places:
        warn(f"Left out {len(places)} demos of held-out prompts: {first_few(places, 3)}.")


def _is_own_demo(example: Example, game: JobGame) -> bool:
    """Tell whether the row shows all that the policy should do, and not only how it should end."""
    question = example.data
    parts = game.rewards.parts if game.rewards else []
    if not question.completion:
        return False
    if example.answer == NO_CALLS and any(isinstance(part, CallsReward) for part in parts):
        return False  # It does not say what to reply instead.
    if game.runs_tools and not game.chosen_reward:
        return bool(question.is_from_chat)  # A bare answer would teach to guess and skip the tools.
    return any(isinstance(part, REPLY_REWARDS) for part in parts)


def _in_prompt_of(case: Case, demo: Demo, prompt_length: int, game: Game) -> Demo:
    """Give a demo the prompt and the tools of the case that its first messages are a copy of."""
    said = [each for each in demo.messages[:prompt_length] if each["role"] not in SYSTEM_ROLES]
    if len(said) > 1 and not isinstance(game, JobGame):
        return demo
    [episode] = openings(game, [case])
    demo = demo._replace(tools=episode.tools or demo.tools)
    if prompt_length == len(demo.prompt):
        return demo._replace(prompt=episode.messages)
    # The case is of a later turn, so the demo's own prompt is the beginning of the case's.
    prompt = _without_system_message(demo.prompt)
    return demo._replace(prompt=with_system_message(prompt, system_message_of(episode.messages)))


def _with_system_message_of(game: JobGame, demo: Demo) -> Demo:
    """Give a demo the job's system message. It keeps its own only where rows have theirs."""
    prompt = demo.prompt
    if len(game.system_messages) == 1:
        prompt = _without_system_message(prompt)
    return demo._replace(prompt=with_system_message(prompt, game.shared_system_message))


def _without_system_message(prompt: Messages) -> Messages:
    return prompt[1:] if len(prompt) > 1 and prompt[0]["role"] in SYSTEM_ROLES else prompt


class _Lessons:
    """It keeps of each demo the turns that should be imitated, and counts the others."""

    def __init__(self, game: Game) -> None:
        self._schema = game.reply_form.schema if game.reply_form else None
        self._wants_json = isinstance(game, JobGame) and game.wants_json
        self._demos: list[Demo] = []
        self._invented: list[str] = []
        self._misfits: list[str] = []

    def add(self, demo: Demo) -> None:
        """Add a demo for each stretch of turns to imitate. The turns between them are context."""
        chat = [*demo.prompt, *(self._as_taught(each, demo) for each in demo.completion)]
        turns, invented = answering_turns(chat, len(demo.prompt), demo.where)
        self._invented += [demo.where] * len(invented)
        taught = {place for place in turns if self._fits(chat[place], demo)}

        own_turns = [place for place, message in enumerate(chat) if message["role"] == "assistant"]
        for is_taught, places in groupby(own_turns, lambda place: place in taught):
            if is_taught:
                stretch = list(places)
                prompt = as_context(chat[: stretch[0]])
                completion = chat[stretch[0] : stretch[-1] + 1]
                self._demos.append(demo._replace(prompt=prompt, completion=completion))

    def finish(self) -> list[Demo]:
        """Warn of what was left out, and return the demos."""
        warn_of_invented(self._invented)
        if self._misfits:
            warn(
                f"{len(self._misfits)} calls or replies do not fit their schema, and are not "
                f"taught: {first_few(self._misfits, 3)}."
            )
        return self._demos

    def _as_taught(self, message: Message, demo: Demo) -> Message:
        if calls_of(message):
            return with_fitted_calls(message, demo.tools, is_padded=False)
        if message["role"] == "assistant" and self._wants_json:
            return message | {"content": as_taught_json(message["content"], self._schema)}
        return message

    def _fits(self, turn: Message, demo: Demo) -> bool:
        if not (demo.judged and demo.tools):  # A teacher may have erred, and then gone on.
            check_calls(turn, demo.tools, demo.where)
        problem = misfit_of_calls(turn, demo.tools) or misfit_of_reply(turn, self._schema)
        if problem:
            self._misfits.append(f"{demo.where} ({problem:.120})")
        return problem is None


class _Prompts:
    """It finds the cases that a demo is of, by the fingerprints of whole chats."""

    def __init__(self, game: Game) -> None:
        self._game = game
        usual_tools = game.tools
        if isinstance(game, JobGame) and not usual_tools:  # Some rows have tools of their own.
            usual_tools = game.toolbox.schemas
        self.tools = {tool["function"]["name"]: tool for tool in usual_tools}
        self._cases: dict[str, dict[str, Case]] = {split: {} for split in SPLITS}
        for split in SPLITS:
            if game.has_examples:
                self._index_examples(split)
            else:
                self._index_openings(split)

        # A demo may have a task's whole prompt, in which the example's text stands between these.
        self._around_text: list[str] = []
        template = game.prompt_for(_SLOT) if game.task and game.task.instructions else None
        if template:
            self._around_text = text_of(template[-1]["content"]).split(_SLOT)

    def _index_examples(self, split: str) -> None:
        for position in range(self._game.size(split)):
            example = self._game.example(split, position)
            own = [] if self._game.judge else [fingerprint(example.text)]
            for each in own:  # A row's other levels share its fingerprints, but not its text.
                self._cases[split][each] = Case(split, position)
            for each in fingerprints_of(example):
                self._cases[split].setdefault(each, Case(split, position))

    def _index_openings(self, split: str) -> None:
        for position in range(min(self._game.size(split), _CASES_COMPARED)):
            [episode] = openings(self._game, [Case(split, position)])
            self._cases[split][chat_fingerprint(episode.messages)] = episode.case
            self.tools |= {tool["function"]["name"]: tool for tool in episode.tools}

    def is_held_out(self, demo: Demo) -> bool:
        """Return whether the demo answers a prompt of eval, at any of its turns."""
        if not self.find(demo, "eval"):
            return False
        # Where episodes begin alike, as in many games, a prompt tells nothing of its split.
        return self._game.has_examples or not self.find(demo, "train")

    def find(self, demo: Demo, split: str) -> tuple[Case, int] | None:
        """Return the case whose prompt the demo begins with, and that prompt's length."""
        for length in _prompt_lengths(demo):
            for each in self._fingerprints_of(demo.messages[:length]):
                if each in self._cases[split]:
                    return self._cases[split][each], length
        return None

    def fingerprints(self, demo: Demo) -> frozenset[str]:
        """Return the fingerprints of all that a model knows once it has learned the demo."""
        found = set()
        for length in _prompt_lengths(demo):
            found.update(self._fingerprints_of(demo.messages[:length]))
        match = self.find(demo, "train")
        if match and self._game.rows:
            found.update(fingerprints_of(self._game.example("train", match[0].position)))
        return frozenset(found)

    def _fingerprints_of(self, prompt: Messages) -> list[str]:
        found = [chat_fingerprint(prompt, with_system=True), chat_fingerprint(prompt)]
        said = [message for message in prompt if message["role"] not in SYSTEM_ROLES]
        if len(said) == 1 and len(self._around_text) == 2:
            before, after = (part.strip() for part in self._around_text)
            text = text_of(said[0]["content"]).strip()
            found.append(fingerprint(text.removeprefix(before).removesuffix(after)))
        return found


def _prompt_lengths(demo: Demo) -> list[int]:
    """Return how many messages precede each of the assistant's turns that are taught."""
    messages = demo.messages
    places = range(len(demo.prompt), len(messages))
    return [place for place in places if messages[place]["role"] == "assistant"]


def _is_evaluation(path: str) -> bool:
    file = Path(path).expanduser()
    is_journal = file.name == "rollouts.jsonl" and file.with_name("evaluation.json").exists()
    return file.is_dir() or is_journal


def _demos_in(
    path: str, game: Game, tools: Sequence[ToolSchema], encoding: str | None
) -> list[Demo]:
    """Return the demos as they are written, each with its own tools or else with `tools`."""
    file = Path(path).expanduser()
    if _is_evaluation(path):
        return [demo._replace(tools=tools) for demo in _successes(file, game)]
    if file.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        encoding = None  # JSON is UTF-8, also beside a spreadsheet's export that is not.
    rows = read_table(file, [(*CHAT_COLUMNS, *PROMPT_COLUMNS)], encoding=encoding)
    schema = game.reply_form.schema if game.reply_form else None
    return [_of_row(WrittenRow(row, tools), schema) for row in rows]


def _of_row(written: WrittenRow, schema: Schema | None) -> Demo:
    """Return the demo of a row, which has a whole chat, or a prompt and a completion."""
    if written.has_chat:
        demo = _of_chat(written.where, written.chat())
    else:
        prompt, _ = written.prompt(PROMPT_COLUMNS)
        cell = written.row.value("completion")
        if not isinstance(cell, list | dict):
            cell = written.row.required("completion")
        demo = Demo(written.where, prompt, written.completion(cell, schema))
        if not _prompt_lengths(demo):
            raise InputError(f"{written.where}: the completion has no turn of the assistant.")
    prompt = with_system_message(demo.prompt, written.system)
    return demo._replace(prompt=prompt, tools=written.tools)


def _successes(folder: Path, game: Game) -> Iterator[Demo]:
    """Yield the episodes of a saved evaluation in which the teacher succeeded."""
    saved = SavedEvaluation(folder)
    played = saved.rollouts()
    good = [
        rollout
        for rollout in played
        if rollout.metrics.get(game.success_metric, 0) >= 1 and not rollout.cut_off
    ]
    if 0 < len(good) < len(played):
        warn(f"Only {len(good)} of the teacher's {len(played)} episodes succeeded, and are demos.")

    for rollout in good:
        where = f"{saved.folder}, {rollout.id}"
        one_turn = [
            {"role": "user", "content": rollout.text},
            {"role": "assistant", "content": rollout.reply},
        ]
        chat = read_chat(rollout.transcript or one_turn, where)
        for message in chat:
            if message["role"] == "assistant":
                visible, *_ = split_reasoning(message["content"])
                message["content"] = visible.strip()
                if not message["content"] and not calls_of(message):
                    message["weight"] = 0
        yield _of_chat(where, chat)._replace(judged=True)


def _of_chat(where: str, chat: Messages) -> Demo:
    """Cut a chat into the prompt, and the part from the assistant's first turn to its last."""
    own_turns = [place for place, message in enumerate(chat) if message["role"] == "assistant"]
    if own_turns[:1] == [0]:  # The assistant greets first, which nothing prompts.
        own_turns.pop(0)
    if not own_turns:
        raise InputError(f"{where}: a demo needs a prompt, and then a turn of the assistant.")
    return Demo(where, chat[: own_turns[0]], chat[own_turns[0] : own_turns[-1] + 1])


def _succeeds(game: Game, case: Case, completion: Messages) -> bool:
    if isinstance(game, JobGame):
        return game.succeeds(case, completion)
    replies = (message["content"] for message in completion if message["role"] == "assistant")
    played = scripted(game, [case], lambda episode: next(replies, None))
    return bool(played) and played[0].metrics[game.success_metric] >= 1
