"""Worked examples for any environment, from chats, a table or a saved evaluation."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from guessgym.calls import arguments_of, as_text, calls_of, read_chat
from guessgym.data.copies import SYSTEM_ROLES, chat_fingerprint, fingerprint
from guessgym.data.tables import Row, read_table
from guessgym.episode import openings
from guessgym.errors import InputError, first_few, unknown, warn
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.game import Game
from guessgym.jobs.game import JobGame
from guessgym.jobs.rows import chat_in
from guessgym.replies import split_reasoning
from guessgym.rollouts import scripted
from guessgym.task import SPLITS, Messages, fingerprints_of, text_of
from guessgym.types import Case, ToolSchema

_CHAT_COLUMNS = ("messages", "conversations")
_PROMPT_COLUMNS = ("prompt", "question")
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
    file = Path(path).expanduser()
    is_journal = file.name == "rollouts.jsonl" and file.with_name("evaluation.json").exists()
    from_teacher = file.is_dir() or is_journal
    demos = list(_successes(file, game) if from_teacher else _written(file, encoding))

    prompts = _Prompts(game)
    kept = []
    held_out = []
    failing = []
    for demo in demos:
        if prompts.is_held_out(demo):
            held_out.append(demo.where)
            continue
        demo = demo._replace(fingerprints=prompts.fingerprints(demo))
        match = prompts.find(demo, "train") if game.has_examples else None
        if match:
            case, prompt_length = match
            if not demo.judged and not _succeeds(game, case, demo.messages[prompt_length:]):
                failing.append(demo.where)
            if prompt_length == 1:  # A bare text gets the environment's own prompt around it.
                demo = demo._replace(prompt=openings(game, [case])[0].messages)
        _check_calls(demo, prompts.tools.keys())
        kept.append(demo._replace(tools=list(prompts.tools.values())))

    _warn_of_held_out(held_out)
    if failing:
        warn(f"{len(failing)} demos fail by the reward, but are taught: {first_few(failing, 3)}.")
    if not kept:
        advice = " Make them with `guessgym eval --split train`." if from_teacher else ""
        raise InputError(f"{path}: no demo is left that succeeds and is not held out.{advice}")
    return kept


def without_held_back(demos: Sequence[Demo], held_back: Collection[str]) -> list[Demo]:
    """Return the demos that have none of these fingerprints, which are of rows held back."""
    kept = [demo for demo in demos if demo.fingerprints.isdisjoint(held_back)]
    _warn_of_held_out([demo.where for demo in demos if not demo.fingerprints.isdisjoint(held_back)])
    if demos and not kept:
        raise InputError("Every demo is of a row that is held back. Lower --validation_size.")
    return kept


def _warn_of_held_out(places: Sequence[str]) -> None:
    if places:
        warn(f"Left out {len(places)} demos of held-out prompts: {first_few(places, 3)}.")


class _Prompts:
    """It finds the cases that a demo is of, by the fingerprints of whole chats."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self.tools = {tool["function"]["name"]: tool for tool in game.tools}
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


def _written(file: Path, encoding: str | None) -> Iterator[Demo]:
    """Yield the demos of a table, whose rows are whole chats, or prompts with completions."""
    if file.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        encoding = None  # JSON is UTF-8, also beside a spreadsheet's export that is not.
    for row in read_table(file, [(*_CHAT_COLUMNS, *_PROMPT_COLUMNS)], encoding=encoding):
        if row.value(*_CHAT_COLUMNS):
            chat = chat_in(row, *_CHAT_COLUMNS) or read_chat(None, row.where)
            yield _of_chat(row.where, chat)
        else:
            yield Demo(row.where, _prompt_in(row), _completion_in(row))


def _prompt_in(row: Row) -> Messages:
    chat = chat_in(row, *_PROMPT_COLUMNS)
    return chat or [{"role": "user", "content": row.required(*_PROMPT_COLUMNS)}]


def _completion_in(row: Row) -> Messages:
    value = row.value("completion")
    if isinstance(value, dict):
        return [{"role": "assistant", "content": as_text(value)}]
    chat = chat_in(row, "completion")
    return chat or [{"role": "assistant", "content": row.required("completion")}]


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
        yield _of_chat(where, chat)._replace(judged=True)


def _of_chat(where: str, chat: Messages) -> Demo:
    """Cut a chat into the prompt, and the part from the assistant's first turn to its last."""
    own_turns = [place for place, message in enumerate(chat) if message["role"] == "assistant"]
    if not own_turns or own_turns[0] == 0:
        raise InputError(f"{where}: a demo needs a prompt, and then a turn of the assistant.")
    return Demo(where, chat[: own_turns[0]], chat[own_turns[0] : own_turns[-1] + 1])


def _check_calls(demo: Demo, tools: Collection[str]) -> None:
    """Refuse a demo whose calls cannot be made. A teacher may have erred, and then gone on."""
    for message in demo.completion:
        for call in calls_of(message):
            name = call["function"]["name"]
            if not tools:
                raise InputError(f"{demo.where}: It calls {name!r}, and there are no --tools.")
            if demo.judged:
                continue
            if name not in tools:
                raise InputError(f"{demo.where}: {unknown('tool', name, tools)}")
            if arguments_of(call) is None:
                raise InputError(f"{demo.where}: the arguments of {name} are no JSON object.")


def _succeeds(game: Game, case: Case, completion: Messages) -> bool:
    if isinstance(game, JobGame):
        return game.succeeds(case, completion)
    replies = (message["content"] for message in completion if message["role"] == "assistant")
    played = scripted(game, [case], lambda episode: next(replies, None))
    return bool(played) and played[0].metrics[game.success_metric] >= 1
