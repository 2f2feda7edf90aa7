"""Opening a run's game again, and telling whether it has changed since."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from guessgym.errors import InputError, first_few, warn
from guessgym.game import Game
from guessgym.hashes import file_hash
from guessgym.importing import located
from guessgym.loader import open_game
from guessgym.origin import Arguments
from guessgym.registry import find_task, task_class
from guessgym.secrets import masked_names
from guessgym_train.runs import migrations
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.record import RunRecord
from guessgym_train.runs.trust import require_consent


def is_own_env(record: RunRecord, name: str) -> bool:
    """Return whether `name` stands for the environment that the run was trained on."""
    if find_task(name):
        is_installed = find_task(record.env_id) is not None
        return is_installed and record.task_class == task_class(name).__name__
    own_names = (record.env_id, record.settings.env_id)
    if name in own_names or located(name) in own_names:
        return True
    return name.endswith(f":{record.env_id}")


def reopen(
    folder: RunFolder,
    name: str | None = None,
    arguments: Arguments | None = None,
    eval_arguments: Arguments | None = None,
    trust: bool = False,
) -> Game:
    """Return the run's game. The name and the arguments that are given win over its own."""
    record = folder.read_run()
    arguments = dict(arguments or {})
    require_consent(folder, trust, replaced=[*arguments, *(["env_id"] if name else [])])

    # What the user gives for both splits also wins over what the run had for eval alone.
    own_for_eval = {n: value for n, value in record.eval_arguments.items() if n not in arguments}
    for_train = with_secrets(folder, {**record.arguments, **arguments}, "-a")
    for_eval = with_secrets(folder, {**own_for_eval, **(eval_arguments or {})}, "--eval-env-args")

    def open_with(more: Arguments) -> Game:
        return open_game(name or record.env_id, {**for_train, **more}, for_eval)

    reads_own_data = all(record.arguments.get(n) == value for n, value in arguments.items())
    scored_texts = eval_answers(folder).keys() if reads_own_data else None
    game = migrations.open_as_stored(record, open_with, scored_texts)
    warn_if_edited(record, game)
    return game.with_turns(record.settings.max_turns, record.settings.history)


def with_secrets(folder: RunFolder, arguments: Mapping[str, Any], flag: str) -> dict[str, Any]:
    """Return the arguments, unless one is still the mask that the run stored for a secret."""
    stored = folder.read_run()
    masks = {**stored.task_arguments, **stored.eval_arguments}
    missing = [name for name in masked_names(masks) if arguments.get(name) == masks[name]]
    if missing:
        raise InputError(
            f"{folder.path} does not store the secret in {first_few(missing)}. Give it again with "
            f"{flag}, or let the env read it from an environment variable."
        )
    return dict(arguments)


def warn_if_edited(record: RunRecord, game: Game) -> None:
    """Warn of each file that is not as it was when the run was trained."""
    hashes = dict(record.files)
    if game.origin.source and record.source_hash:
        hashes[str(game.origin.source)] = record.source_hash
    for name, before in hashes.items():
        if Path(name).is_file() and file_hash(Path(name)) != before:
            warn(f"{name} has changed since the run was trained on it.")
    if record.wrapped and not game.origin.wrapped:
        warn("The run was given an env from Python. Any wrappers that it had are missing here.")


def what_changed(folder: RunFolder, game: Game) -> str:
    """Say how the game's data differs from the run's."""
    changes = []
    labels_before = folder.read_run().candidates
    added = [label for label in game.choices.candidates if label not in labels_before]
    if added:
        changes.append(f"new labels: {first_few(added)}")
    gone = [label for label in labels_before if label not in game.choices.candidates]
    if gone:
        changes.append(f"labels that are gone: {first_few(gone)}")

    if game.rows and game.has_examples:
        before = eval_answers(folder)
        now = {example.text: example.answer for example in game.rows.eval}
        left = before.keys() - now.keys()
        if left:
            changes.append(f"{len(left)} of its {len(before)} eval rows left eval")
        relabelled = [text for text in before.keys() & now.keys() if before[text] != now[text]]
        if relabelled:
            changes.append(f"{len(relabelled)} eval rows have another answer")
    return "; ".join(changes) or "its arguments, prompt or train rows differ"


def eval_answers(folder: RunFolder) -> dict[str, str]:
    """Return the texts that the run was scored on, each with its answer."""
    stages = folder.read_stages().values()
    return {rollout.text: rollout.answer for rollouts in stages for rollout in rollouts}
