"""Making the record of a new run."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from guessgym.game import Game
from guessgym.hashes import file_hash
from guessgym.importing import located
from guessgym.jobs.game import JobGame
from guessgym.origin import file_arguments
from guessgym.play import openings
from guessgym.secrets import masked
from guessgym.types import Case
from guessgym_train.runs.prompts import prompt_with_slot
from guessgym_train.runs.record import RunRecord


def new_record(game: Game, settings: Mapping[str, Any], sources: Mapping[str, str]) -> RunRecord:
    """Return the record of a run on `game`. The base's fingerprint is added once it is loaded."""
    origin = game.origin
    files = list(origin.files)
    if settings["demos"]:
        files.append(Path(settings["demos"]))

    record = {
        "id": secrets.token_hex(4),
        "settings": masked(dict(settings)),
        "sources": dict(sources),
        "base_fingerprint": None,
        "env_id": _name_from_any_folder(game),
        "task_class": type(game.task).__name__ if game.task else None,
        "task_arguments": masked(dict(origin.arguments)),
        "paths": file_arguments(origin.arguments),
        "eval_arguments": masked(
            {**origin.eval_arguments, **file_arguments(origin.eval_arguments)}
        ),
        "wrapped": origin.wrapped,
        "data_hash": game.data_hash(),
        "source_hash": origin.source_hash(),
        "files": {str(file): file_hash(file) for file in files if file.is_file()},
        "success_metric": game.success_metric,
        "format_metric": game.format_metric,
        "prompt": prompt_with_slot(game),
        "system": _system_message(game),
        "candidates": dict(zip(game.choices.candidates, game.choices.answers, strict=False)),
        "tools": list(game.tools),
        "reply_form": asdict(game.reply_form) if game.reply_form else None,
    }
    # Arguments from Python may be any objects, and the record must equal what is read back.
    return RunRecord.model_validate(json.loads(json.dumps(record, default=str)))


def _system_message(game: Game) -> str | None:
    """Return the message with which a game's episodes begin. A task's is part of its prompt."""
    if isinstance(game, JobGame):
        return game.shared_system_message
    if game.has_examples:
        return None
    [episode] = openings(game, [Case("train", 0)])
    for message in episode.messages:
        if message["role"] == "system" and isinstance(message["content"], str):
            return message["content"]
    return None


def _name_from_any_folder(game: Game) -> str:
    source = game.origin.source
    attribute = game.name.rpartition(":")[2]
    if source and source.parent == Path.cwd() and attribute.isidentifier():
        return f"{source}:{attribute}"  # As a module, it would be found only from this folder.
    return located(game.name)
