"""`run.json`: what a run was trained on, and finding that again later."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from guessgym.data.images import image_urls
from guessgym.episode import openings
from guessgym.errors import InputError, first_few, warn
from guessgym.game import Game
from guessgym.hashes import file_hash
from guessgym.importing import located
from guessgym.loader import open_game
from guessgym.origin import file_arguments
from guessgym.registry import find_task, task_class
from guessgym.task import Messages
from guessgym.types import Case
from guessgym_train.runs.folder import TEXT_SLOT, RunFolder

Run = Mapping[str, Any]
_OF_ONE_COMMAND = ("output_dir", "resume_from_checkpoint")
_PROMPTS_COMPARED = 5


def run_record(game: Game, settings: Mapping[str, Any]) -> dict[str, Any]:
    files = [*game.origin.files, *map(Path, filter(None, [settings["demos"]]))]
    opening = [] if game.has_examples else openings(game, [Case("train", 0)])[0].messages
    record = {
        "id": secrets.token_hex(4),
        "env_id": _name_from_anywhere(game),
        "task_class": type(game.task).__name__ if game.task else None,
        "task_arguments": game.origin.arguments,
        "paths": file_arguments(game.origin.arguments),
        "eval_arguments": {
            **game.origin.eval_arguments,
            **file_arguments(game.origin.eval_arguments),
        },
        "source_hash": game.origin.source_hash(),
        "files": {str(file): file_hash(file) for file in files if file.is_file()},
        "tools": list(game.tools),
        "system": next((m["content"] for m in opening if m["role"] == "system"), None),
        "wrapped": game.origin.wrapped,
        "data_hash": game.data_hash(),
        "success_metric": game.success_metric,
        "format_metric": game.format_metric,
        "prompt": prompt_with_slot(game),
        "candidates": dict(zip(game.choices.candidates, game.choices.answers, strict=False)),
        "settings": {n: value for n, value in settings.items() if n not in _OF_ONE_COMMAND},
    }
    plain: dict[str, Any] = json.loads(json.dumps(record, default=str))
    return plain


def prompt_with_slot(game: Game) -> Messages | None:
    """The opening chat, if there is one turn and a text or a photo is all that varies in it."""
    if not (game.has_examples and game.one_turn) and not game.judge:
        return None
    cases = [Case("train", n) for n in range(min(game.size("train"), _PROMPTS_COMPARED))]
    if game.shows_photos:
        chat = openings(game, cases[:1])[0].messages
        return next((_replaced(chat, url, TEXT_SLOT) for url in image_urls(chat)), None)
    with suppress(Exception):  # a task that parses its texts may fail on the slot
        if game.choices.candidates and not game.origin.wrapped:
            return game.prompt_for(TEXT_SLOT)
        slotted, *real = openings(game, [Case("train", 0, text=TEXT_SLOT), *cases])
        if all(filled(slotted.messages, e.example.text) == e.messages for e in real):
            return slotted.messages
    return None


def filled(prompt: Messages, text: str) -> Messages:
    messages: Messages = _replaced(prompt, TEXT_SLOT, text)
    return messages


def is_own_env(run: Run, name: str) -> bool:
    if find_task(name):
        return bool(find_task(run["env_id"]) and run["task_class"] == task_class(name).__name__)
    names = (run["env_id"], run["settings"]["env_id"])
    return name in names or located(name) in names or name.endswith(f":{run['env_id']}")


def reopen(
    run: Run,
    name: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    eval_arguments: Mapping[str, Any] | None = None,
) -> Game:
    """The run's game, with the given arguments over its own."""
    game = open_game(
        name or run["env_id"],
        {**run["task_arguments"], **run["paths"], **(arguments or {})},
        {n: v for n, v in run["eval_arguments"].items() if n not in (arguments or {})}
        | dict(eval_arguments or {}),
    )
    game = game.with_turns(run["settings"].get("max_turns"), run["settings"].get("history"))
    warn_if_edited(run, game)
    return game


def warn_if_edited(run: Run, game: Game) -> None:
    hashes = {str(game.origin.source): run["source_hash"]} | run.get("files", {})
    for name, before in hashes.items():
        if before and Path(name).is_file() and file_hash(Path(name)) != before:
            warn(f"{name} has changed since the run was trained on it.")
    if run["wrapped"] and not game.origin.wrapped:
        warn("The run was given an env from Python. Any wrappers that it had are missing here.")


def what_changed(folder: RunFolder, game: Game) -> str:
    before, answers = folder.read_run()["candidates"], _eval_answers(folder)
    examples = (game.example("eval", n) for n in range(game.size("eval") * game.has_examples))
    now = {example.text: example.answer for example in examples}
    changes = []
    if added := [label for label in game.choices.candidates if label not in before]:
        changes.append(f"new labels: {first_few(added)}")
    if gone := [label for label in before if label not in game.choices.candidates]:
        changes.append(f"labels that are gone: {first_few(gone)}")
    if now and (left := answers.keys() - now.keys()):
        changes.append(f"{len(left)} of its {len(answers)} eval rows left eval")
    if relabelled := sum(now.get(text, answer) != answer for text, answer in answers.items()):
        changes.append(f"{relabelled} eval rows have another answer")
    return "; ".join(changes) or "its arguments, prompt or train rows differ"


def surely_held_out(folder: RunFolder, game: Game, cases: Sequence[Case]) -> list[Case]:
    """Where the data has changed: the cases that the run itself was evaluated on."""
    known, changed = _eval_answers(folder), what_changed(folder, game)
    kept = [case for case in cases if game.example(case.split, case.position).text in known]
    said = f"The data is not as {folder.path} read it ({changed})"
    if not kept:
        raise InputError(f"{said}, and no row is known to be held out. Name other data with -a.")
    warn(f"{said}. Only the {len(kept)} rows that it is known to have held out are scored.")
    return kept


def _eval_answers(folder: RunFolder) -> dict[str, str]:
    return {r.text: r.answer for stage in folder.read_stages().values() for r in stage}


def _name_from_anywhere(game: Game) -> str:
    attribute = game.name.rpartition(":")[2]
    if game.origin.source and game.origin.source.parent == Path.cwd() and attribute.isidentifier():
        return f"{game.origin.source}:{attribute}"  # as a module, it is found only from this folder
    return located(game.name)


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(part, old, new) for key, part in value.items()}
    if isinstance(value, list):
        return [_replaced(part, old, new) for part in value]
    return value.replace(old, new) if isinstance(value, str) else value
