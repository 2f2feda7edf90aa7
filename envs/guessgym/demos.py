"""Worked examples for any environment, from chats, a table or a saved evaluation."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from guessgym.calls import arguments_of, as_text, calls_of, read_chat
from guessgym.data.tables import read_table
from guessgym.episode import openings
from guessgym.errors import InputError, first_few, unknown, warn
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.game import Game
from guessgym.jobs.game import JobGame
from guessgym.jobs.rows import chat_in
from guessgym.replies import split_reasoning
from guessgym.rollouts import scripted
from guessgym.task import SPLITS, Messages, text_of
from guessgym.types import Case

_CHATS, _PROMPTS = ("messages", "conversations"), ("prompt", "question")
_CASES_COMPARED = 200  # of each split, where only playing shows a prompt


class Demo(NamedTuple):
    where: str
    prompt: Messages
    completion: Messages  # its assistant's turns are imitated
    judged: bool = False
    tools: Sequence[Any] = ()

    @property
    def messages(self) -> Messages:
        return [*self.prompt, *self.completion]


def read_demos(path: str, game: Game, held_back: Sequence[int] = ()) -> list[Demo]:
    """Less those of a held-out prompt. `held_back` are train's positions that count as such."""
    file = Path(path).expanduser()
    saved = (file if file.is_dir() else file.parent) / "evaluation.json"
    from_teacher = file.is_dir() or (saved.exists() and file.name == "rollouts.jsonl")
    demos = list(_successes(file, game) if from_teacher else _written(file))
    known, kept, left_out, failing = _Prompts(game, demos), [], [], []
    for demo in demos:
        _check_calls(demo, set(known.tools))
        case, held_out = known.find(demo, "train"), known.find(demo, "eval")
        # Where episodes begin alike, as in many games, a prompt tells nothing of its split.
        if (held_out and (game.has_examples or not case)) or (case and case.position in held_back):
            left_out.append(demo.where)
            continue
        if case and game.has_examples:
            if len(demo.prompt) == 1:  # a bare text gets the environment's own prompt around it
                demo = demo._replace(prompt=openings(game, [case])[0].messages)
            if not demo.judged and not _succeeds(game, case, demo):
                failing.append(demo.where)
        kept.append(demo._replace(tools=list(known.tools.values())))
    if left_out:
        warn(f"Left out {len(left_out)} demos of held-out prompts: {first_few(left_out, 3)}.")
    if failing:
        warn(f"{len(failing)} demos fail by the reward, but are taught: {first_few(failing, 3)}.")
    if not kept:
        advice = " Make them with `guessgym eval --split train`." * from_teacher
        raise InputError(f"{path}: no demo is left that succeeds and is not held out.{advice}")
    return kept


class _Prompts:
    """The cases that demos may be of, by their prompt's last message or their bare text."""

    def __init__(self, game: Game, demos: Sequence[Demo]) -> None:
        self._cases: dict[tuple[str, str], Case] = {}
        self.tools = {tool["function"]["name"]: tool for tool in game.tools}
        wanted = {_key(demo.prompt[-1]["content"]) for demo in demos}
        prompts = "\n".join(wanted)
        for split in SPLITS:
            count = (
                game.size(split) if game.has_examples else min(game.size(split), _CASES_COMPARED)
            )
            for case in (Case(split, position) for position in range(count)):
                texts = [_key(game.example(split, case.position).text)]
                if not game.has_examples or texts[0] in prompts:
                    [episode] = openings(game, [case])
                    texts.append(_key(episode.messages[-1]["content"]))
                    self.tools |= {tool["function"]["name"]: tool for tool in episode.tools}
                    self._cases |= {(split, text): case for text in texts}

    def find(self, demo: Demo, split: str) -> Case | None:
        return self._cases.get((split, _key(demo.prompt[-1]["content"])))


def _key(content: Any) -> str:
    return " ".join(text_of(content).split()).casefold()


def _written(file: Path) -> Iterator[Demo]:
    for row in read_table(file, [(*_CHATS, *_PROMPTS)]):
        if row.value(*_CHATS):
            yield _of_chat(row.where, chat_in(row, *_CHATS) or read_chat(None, row.where))
            continue
        prompt = chat_in(row, *_PROMPTS) or [{"role": "user", "content": row.required(*_PROMPTS)}]
        said = row.value("completion")
        if isinstance(said, dict):
            completion = [{"role": "assistant", "content": as_text(said)}]
        else:
            completion = chat_in(row, "completion") or [
                {"role": "assistant", "content": row.required("completion")}
            ]
        yield Demo(row.where, prompt, completion)


def _successes(folder: Path, game: Game) -> Iterator[Demo]:
    saved = SavedEvaluation(folder)
    played = saved.rollouts()
    good = [r for r in played if r.metrics.get(game.success_metric, 0) >= 1 and not r.cut_off]
    if 0 < len(good) < len(played):
        warn(f"Only {len(good)} of the teacher's {len(played)} episodes succeeded, and are demos.")
    for rollout in good:
        where = f"{saved.folder}, {rollout.id}"
        alone = [
            {"role": "user", "content": rollout.text},
            {"role": "assistant", "content": rollout.reply},
        ]
        chat = read_chat(rollout.transcript or alone, where)
        for message in (each for each in chat if each["role"] == "assistant"):
            message["content"] = split_reasoning(message["content"])[0].strip()
        yield _of_chat(where, chat)._replace(judged=True)


def _of_chat(where: str, chat: Messages) -> Demo:
    own = [place for place, message in enumerate(chat) if message["role"] == "assistant"]
    if not own or not own[0]:
        raise InputError(f"{where}: a demo needs a prompt, and then a turn of the assistant.")
    return Demo(where, chat[: own[0]], chat[own[0] : own[-1] + 1])


def _check_calls(demo: Demo, tools: set[str]) -> None:
    for call in (call for message in demo.completion for call in calls_of(message)):
        name = call["function"]["name"]
        if name not in tools and not (
            demo.judged and tools
        ):  # a teacher may have erred and gone on
            hint = (
                unknown("tool", name, tools)
                if tools
                else f"It calls {name!r}, and there are no --tools."
            )
            raise InputError(f"{demo.where}: {hint}")
        if arguments_of(call) is None and not demo.judged:
            raise InputError(f"{demo.where}: the arguments of {name} are no JSON object.")


def _succeeds(game: Game, case: Case, demo: Demo) -> bool:
    if isinstance(game, JobGame):
        return game.succeeds(case, demo.completion)
    replies = (message["content"] for message in demo.completion if message["role"] == "assistant")
    played = scripted(game, [case], lambda _: next(replies, None))
    return bool(played) and played[0].metrics[game.success_metric] >= 1
