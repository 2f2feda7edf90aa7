"""What earlier releases stored, brought up to date. No other module knows their formats.

The first part upgrades stored files as they are read. The second works out which rows a run of
format 1 to 3 trained on and held out, since those stored no list of rows.
"""

import json
import sys
import sysconfig
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from guessgym.calls import as_text
from guessgym.data.decoding import EncodingError
from guessgym.data.splits import capped, grouped, shuffled
from guessgym.data.tables import column_key
from guessgym.errors import DataWarning, InputError, warn
from guessgym.evaluation.saved import FORMAT_VERSION as EVALUATION_FORMAT_VERSION
from guessgym.files import read_versioned, write_json
from guessgym.game import Game
from guessgym.hashes import digest, file_hash
from guessgym.jobs.rows import read_examples
from guessgym.loader import open_game
from guessgym.registry import find_task
from guessgym.task import Example, Messages, Task, named_by_content
from guessgym_train.runs.prompts import prompt_with_slot
from guessgym_train.runs.record import FORMAT_VERSION, RunRecord

T = TypeVar("T")
Splits = tuple[list[Example], list[Example]]
Arguments = Mapping[str, Any]
Json = dict[str, Any]

_BEER_CLASSES = ("czech_beer_brand_name.task.CzechBeer", "czech_beer_hints.task.CzechBeerHints")
_GUESSED_ENCODINGS = ("cp1250", "cp1252", "utf-16-le", "utf-16-be", "utf-32")
_BEER_EVAL_SIZE = 40
_BEER_LEVELS = "detailed,short,brief,minimal"
_MOST_HELD_OUT = 200  # of a job or of reasoning-gym


# Stored files


def upgraded(file: Path, stored: Json) -> Json:
    """Return the content of a JSON file in a run folder, in today's format."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    if file.name == "run.json":
        return _upgraded_run(stored)
    if file.name == "summary.json":
        return _upgraded_summary(stored)
    if file.name == "calibration.json":
        return _upgraded_calibration(stored, file.parent)
    return stored


def _upgraded_run(run: Json) -> Json:
    version = run["format_version"]
    settings = run["settings"]
    arguments = run["task_arguments"]

    if version < 2:
        run |= {"eval_arguments": {}, "paths": {}, "source_hash": None, "wrapped": False}
        settings.setdefault("objective", "advantage")
        settings.setdefault("word_dropout", 0.0)
        if isinstance(settings.get("chat_template_kwargs"), str):
            settings["chat_template_kwargs"] = json.loads(settings["chat_template_kwargs"])

    if version < 3:
        run |= {"files": {}, "tools": [], "system": None}
        settings["history"] = "all"
        if run["env_id"].startswith("reasoning-gym/"):
            arguments.setdefault("size", 2000)  # It was the default, however slow the generator.

    run.pop("ignores_legal_replies", None)
    settings.pop("curriculum", None)
    settings |= {"constrain": False, "quantize": "none", "tool_prompt": "full"}
    settings["word_dropout_ramp"] = 0.0
    if settings.get("demos"):
        rate = settings["learning_rate"]
        settings["demo_learning_rate"] = max(rate, min(4 * rate, 3e-3))
    stable_split = bool(arguments.pop("stable_split", False))
    run["earlier_release"] = {"version": version, "stable_split": stable_split}
    return run | {"sources": {}, "base_fingerprint": None}


def _upgraded_summary(summary: Json) -> Json:
    """Add what is missing. These runs always kept the adapter of their last stage."""
    last_stage = list(summary["stages"])[-1]
    if last_stage == "warmup" and not summary["config"].get("format_warmup_steps"):
        last_stage = "base"
    return {
        "kept": last_stage,
        "train_scores": {},
        "stopped_early_from": None,
        "calibration": None,
        "macro_f1": None,
        "truncated": 0,
        **summary,
    }


def _upgraded_calibration(calibration: Json, folder: Path) -> Json:
    """Keep Platt's scaling, and drop the test of scope by spelling that format 2 had."""
    if "grams" not in calibration:
        return calibration
    warn(
        f"{folder} has no test for texts that fit no label, so they may get a high confidence. "
        "To fit one, run `guessgym train --resume_from_checkpoint` on its run folder."
    )
    return {name: calibration[name] for name in ("rows", "slope", "offset")}


def upgraded_card(file: Path, card: Json) -> Json:
    """Return an export's `guessgym.json` in today's format."""
    if card.get("calibration"):
        card["calibration"] = _upgraded_calibration(card["calibration"], file.parent)
    return card


def stored_prompt(record: RunRecord) -> Messages | None:
    """Return the run's prompt. Format 1 stored it only for a task with labels."""
    is_format_1 = record.earlier_release and record.earlier_release.version == 1
    if record.prompt or not is_format_1 or not find_task(record.env_id):
        return record.prompt
    return prompt_with_slot(open_game(record.env_id, record.arguments))


def step_state(stored: Mapping[str, Any], cases_in_batches: int) -> Json:
    """Return the state that a checkpoint holds for its stage's next step.

    Format 1 held none, but its schedule had drawn exactly the cases of its batches.
    """
    state = {"drawn": cases_in_batches, "rollouts": [], "rule": {}, **stored}
    if "schedule" in state:
        state["drawn"] = state["schedule"]["drawn"]

    # The credit rule's table had lists for entries.
    fields = ("count", "low", "high", "variance", "squared_rewards", "following")
    for moves in state["rule"].get("states", {}).values():
        for move, entry in moves.items():
            if isinstance(entry, list):
                moves[move] = dict(zip(fields, entry, strict=True))
    return state


def is_users_own_code(name: str, record: RunRecord, folder: Path) -> bool:
    """Return whether a run from before the list of trusted runs names the user's own file.

    It does if that file lies, unchanged, at the very path at which the run was trained. A file that
    came inside the run's folder does not count, nor does a library's, whose path anyone can guess.
    """
    file = Path(name.rpartition(":")[0])
    if not record.earlier_release or file.suffix != ".py" or not file.is_file():
        return False
    libraries = [sys.prefix, sys.base_prefix, *sysconfig.get_paths().values()]
    if any(file.is_relative_to(Path(place).resolve()) for place in [str(folder), *libraries]):
        return False
    if file != file.resolve() or {"site-packages", "dist-packages"} & set(file.parts):
        return False
    return file_hash(file) in (record.source_hash, record.files.get(str(file)))


# The rows of a run


def open_as_stored(
    record: RunRecord, open_with: Callable[[Arguments], Game], scored_texts: Collection[str] | None
) -> Game:
    """Open a run's game with its tables read and split as the run had them.

    `open_with` opens the game with further arguments. If the data has changed since, only the
    `scored_texts` are known to have been held out. Without those, the game gets today's split.
    """
    if not record.earlier_release:
        return open_with({})
    try:
        return _with_released_split(record, _with_released_replies(open_with, {}), scored_texts)
    except EncodingError:
        if "encoding" in record.arguments:
            raise
        for encoding in _GUESSED_ENCODINGS:
            with suppress(InputError):
                game = _with_released_replies(open_with, {"encoding": encoding})
                game = _with_released_split(record, game, None)
                if game.data_hash() == record.data_hash:
                    return game
        raise


def _with_released_replies(open_with: Callable[[Arguments], Game], arguments: Arguments) -> Game:
    """Open the game. Runs of the hint game were trained on guesses that began with their tag."""
    game = open_with(arguments)
    if game.task and getattr(game.task.config, "name_first", False):
        return open_with({**arguments, "name_first": False})
    return game


def _with_released_split(
    record: RunRecord, game: Game, scored_texts: Collection[str] | None
) -> Game:
    if not record.earlier_release or not game.rows:
        return game
    version = record.earlier_release.version
    arguments = {**record.arguments, "stable_split": record.earlier_release.stable_split}
    arguments["encoding"] = game.origin.arguments.get("encoding")
    train = game.rows.train
    held_out = game.rows.eval
    try:
        if game.has_examples:
            splits = released_split(game.task, train, held_out, arguments, version)
        else:
            splits = _verifiers_split([*train, *held_out])
    except InputError:  # The run's own table is gone, and the game reads another.
        return game

    for candidate in (game.with_rows(*splits), game):
        if candidate.data_hash() == record.data_hash:
            return candidate
    if scored_texts is None or not game.has_examples:
        return game
    examples = [*train, *held_out]
    return game.with_rows(
        [example for example in examples if example.text not in scored_texts],
        [example for example in examples if example.text in scored_texts],
    )


def for_saved_evaluation(folder: Path, game: Game) -> Game:
    """Return the game with the split of the evaluation in `folder`, so that it can be continued."""
    file = folder / "evaluation.json"
    if not file.exists() or not game.rows or not game.has_examples:
        return game
    stored = read_versioned(file, EVALUATION_FORMAT_VERSION)
    settings = stored["settings"]

    variants = [game]
    if game.data_hash() != settings["data_hash"]:
        for stable_split in (False, True):
            arguments = {**game.origin.arguments, "stable_split": stable_split}
            splits = released_split(game.task, game.rows.train, game.rows.eval, arguments, 3)
            variants.append(game.with_rows(*splits))
    matching = [each for each in variants if each.data_hash() == settings["data_hash"]]
    if not matching:
        return game

    if "stable_split" in settings["task_arguments"]:  # No task has this argument any more.
        del settings["task_arguments"]["stable_split"]
        write_json(file, stored)
    return matching[0]


def stored_held_back(record: RunRecord, game: Game) -> tuple[list[int], list[int]] | None:
    """Return the positions in train of an earlier release's validation and calibration rows."""
    if not record.earlier_release:
        return None

    def label(cluster: list[int]) -> str:
        return game.example("train", cluster[0]).answer if game.choices.candidates else ""

    positions = list(range(game.size("train")))
    held_back = []
    for size in (record.settings.validation_size, record.settings.calibration_size):
        taken: list[list[int]] = []
        if size:
            clusters = grouped(positions, lambda position: game.example("train", position).cluster)
            kept, taken = _stratified(clusters, label, size, seed=0, rank_by=None)
            positions = sorted(_joined(kept))
        held_back.append(_joined(taken))
    validation, calibration = held_back
    return validation, calibration


def _verifiers_split(examples: Sequence[Example]) -> Splits:
    """Split the problems of a verifiers environment that has no eval problems of its own."""
    examples = _by_position(examples)
    copies = shuffled(grouped(examples, lambda example: digest(example.data.asked)), 0)
    if len(copies) == 1:
        copies = [[example] for example in shuffled(examples, 0)]
    cut = min(max(len(copies) // 5, 1), _MOST_HELD_OUT)
    train = _joined(copies[cut:])
    held_out = [same[0] for same in copies[:cut]]
    return (
        [replace(example, id=f"train-{place}", group="") for place, example in enumerate(train)],
        [replace(example, id=f"eval-{place}", group="") for place, example in enumerate(held_out)],
    )


def released_split(
    task: Task[Any] | None,
    train: Sequence[Example],
    held_out: Sequence[Example],
    arguments: Arguments,
    version: int,
) -> Splits:
    """Return the examples as a run of `format_version` 1 to 3 split, ordered and named them.

    Those runs stored no list of rows. `train` and `held_out` are today's, `task` is None for a
    job, and `arguments` are the run's own. The result is right only if the data has not changed,
    so check it against the run's `data_hash`. A task whose split has not changed is left as it is.
    """
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # all were given before
        if task is None:
            return _job_split(train, held_out, arguments)
        # A user's subclass has the split of the class whose `load` it inherits.
        loader = next(kind for kind in type(task).__mro__ if "load" in vars(kind))
        name = f"{loader.__module__}.{loader.__name__}"
        if name in _BEER_CLASSES:
            return _beer_split(task, arguments, version)
        if name in _SPLITS_BY_CLASS:
            return _SPLITS_BY_CLASS[name](task, arguments)
    return list(train), list(held_out)


def _beer_split(task: Task[Any], arguments: Arguments, version: int) -> Splits:
    config = task.config
    has_levels = hasattr(config, "description_levels")
    # A row that lacks the run's levels still took part in the split.
    whole = _reloaded(task, description_levels=_BEER_LEVELS) if has_levels else task
    train, held_out = _in_file_order(whole, bool(config.eval_dataset_path))
    rows = grouped(train, lambda example: example.position)
    eval_rows = grouped(held_out, lambda example: example.position)
    if not eval_rows:
        size = config.eval_size
        is_default = "eval_size" not in arguments if version >= 3 else size == _BEER_EVAL_SIZE
        if is_default:
            size = min(size, len(rows) // 2)
        rank_by = (lambda row: row[0].text) if arguments.get("stable_split") else None
        rows, eval_rows = _stratified(rows, lambda row: row[0].answer, size, config.seed, rank_by)

    def examples(side: list[list[Example]], prefix: str) -> list[Example]:
        named = []
        for row in shuffled(side, config.seed):
            name = f"{prefix}-{row[0].position}"
            if not has_levels:
                named.append(replace(row[0], id=name, group=""))
                continue
            by_level = {example.level: example for example in row}
            for level in config.description_levels.split(","):
                if level in by_level:
                    named.append(replace(by_level[level], id=f"{name}/{level}", group=name))
        return named

    held_out = examples(eval_rows, "eval-row" if config.eval_dataset_path else "row")
    return examples(rows, "row"), _renamed_if_stable(held_out, arguments)


def _classify_split(task: Task[Any], arguments: Arguments) -> Splits:
    config = task.config
    train, held_out = _in_file_order(task, bool(config.eval_path))
    train, held_out = _text_split(
        _named(train, "row"), _named(held_out, "eval-row"), config.test_size, config.seed, arguments
    )
    return train, _renamed_if_stable(held_out, arguments)


def _spam_split(task: Task[Any], arguments: Arguments) -> Splits:
    config = task.config
    whole = _reloaded(task, max_examples=-1)
    one_file = any(example.id.startswith("row-") for example in whole.examples("train"))
    train, held_out = _in_file_order(whole, not one_file)
    train = _named(train, "row" if one_file else "train")
    train, held_out = _text_split(train, _named(held_out, "test"), 0.2, config.seed, arguments)
    return capped(train, config.max_examples), capped(held_out, config.max_examples)


def _text_split(
    train: list[Example], held_out: list[Example], share: float, seed: int, arguments: Arguments
) -> Splits:
    """Split labelled texts, of which only exact copies of an eval text left train."""
    train = [replace(example, group=_sha256(example.text)[:16]) for example in train]
    held_out = [replace(example, group=_sha256(example.text)[:16]) for example in held_out]
    if not held_out:
        size = max(round(len(train) * share), 1)
        rank_by = (lambda example: example.text) if arguments.get("stable_split") else None
        train, held_out = _stratified(train, lambda example: example.answer, size, seed, rank_by)
    in_eval = {example.text for example in held_out}
    train = [example for example in train if example.text not in in_eval]
    return shuffled(train, seed), shuffled(held_out, seed)


def _photo_split(task: Task[Any], arguments: Arguments) -> Splits:
    config = task.config
    whole = _reloaded(task, max_per_label=-1)
    train, held_out = _in_file_order(whole, bool(config.eval_images_dir))
    # A photo is the list of its examples, one for each level.
    photos = grouped(train, lambda example: example.position)
    eval_photos = grouped(held_out, lambda example: example.position)
    if not eval_photos:
        copies = grouped(photos, lambda photo: photo[0].group)
        size = max(round(len(copies) * config.test_size), 1)
        rank_by = (lambda same: same[0][0].group) if arguments.get("stable_split") else None
        kept, taken = _stratified(
            copies, lambda same: same[0][0].answer, size, config.seed, rank_by
        )
        photos = _joined(kept)
        eval_photos = _joined(taken)
    by_label = grouped(shuffled(photos, config.seed), lambda photo: photo[0].answer)
    photos = _joined(capped(of_label, config.max_per_label) for of_label in by_label)

    def examples(side: list[list[Example]], prefix: str) -> list[Example]:
        return [
            replace(example, id=f"{prefix}-{place}/{example.level}")
            for place, photo in enumerate(shuffled(side, config.seed), 1)
            for example in photo
        ]

    held_out = _renamed_if_stable(examples(eval_photos, "eval-photo"), arguments)
    return examples(photos, "photo"), held_out


def _night_lights_split(task: Task[Any], arguments: Arguments) -> Splits:
    config = task.config
    examples, _ = _in_file_order(_reloaded(task, max_examples=-1), has_eval_file=False)
    groups = shuffled(grouped(examples, lambda example: example.group), config.seed)
    cut = min(max(round(len(groups) * config.test_size), 1), len(groups) - 1)
    train = shuffled(_joined(groups[cut:]), config.seed)
    held_out = shuffled(_joined(groups[:cut]), config.seed)
    return capped(train, config.max_examples), capped(held_out, config.max_examples)


def _futurex_split(task: Task[Any], arguments: Arguments) -> Splits:
    config = task.config
    whole = _reloaded(task, num_train_examples=-1, num_eval_examples=-1, test_size=None)
    examples = [
        replace(example, id=f"{example.group or 'row'}-{example.position}")
        for example in _by_position(whole.examples("train"))
    ]
    examples = _joined(shuffled(grouped(examples, lambda example: example.cluster), config.seed))
    if config.num_eval_examples < 0:
        train = capped(examples, config.num_train_examples)
        return train, train
    held_out = examples[: config.num_eval_examples]
    seen = {key for example in held_out for key in (example.cluster, example.text)}
    train = [example for example in examples if seen.isdisjoint((example.cluster, example.text))]
    return capped(train, config.num_train_examples), held_out


def _reasoning_split(task: Task[Any], arguments: Arguments) -> Splits:
    whole = _reloaded(task, size=arguments.get("size", 2000))
    examples, _ = _in_file_order(whole, has_eval_file=False)
    examples = [
        replace(example, id=f"item-{place}")
        for place, example in enumerate(shuffled(examples, task.config.seed))
    ]
    cut = min(max(len(examples) // 5, 1), _MOST_HELD_OUT)
    return examples[cut:], examples[:cut]


_SPLITS_BY_CLASS: dict[str, Callable[[Task[Any], Arguments], Splits]] = {
    "guessgym_classify.task.Classify": _classify_split,
    "spam_detection_rl_environment.task.SpamDetection": _spam_split,
    "guessgym_classify_images.task.ClassifyImages": _photo_split,
    "finalyser_nighttime_lights.task.NighttimeLights": _night_lights_split,
    "futurex_past.task.FutureXPast": _futurex_split,
    "guessgym.adapters.reasoning.ReasoningGym": _reasoning_split,
}


def _job_split(
    train: Sequence[Example], held_out: Sequence[Example], arguments: Arguments
) -> Splits:
    has_eval_file = bool(arguments.get("eval_dataset"))
    # The table is read again for the rows that today's split leaves out.
    table = read_examples(
        arguments["dataset"], "train", arguments.get("prompt_column"), {}, arguments.get("encoding")
    )
    loaded = [*table, *train] if has_eval_file else [*table, *train, *held_out]
    by_position = {example.position: example for example in loaded}
    rows = _named(map(_as_released_job_row, by_position.values()), "row")
    if has_eval_file:
        eval_rows = _named(map(_as_released_job_row, _by_position(held_out)), "eval-row")
    else:
        same_prompt = shuffled(grouped(rows, lambda example: example.group), 0)
        size = min(max(len(rows) // 5, 1), _MOST_HELD_OUT)
        eval_rows = []
        while len(same_prompt) > 1 and len(eval_rows) < size:
            eval_rows += same_prompt.pop()
    in_eval = {example.group for example in eval_rows}
    rows = [example for example in rows if example.group not in in_eval]
    return rows, eval_rows if has_eval_file else eval_rows[:_MOST_HELD_OUT]


def _as_released_job_row(example: Example) -> Example:
    """Restore the row's group, and keep each column only under the file's own name for it."""
    chat = as_text([[message["role"], message["content"]] for message in example.data.messages])
    group = digest(" ".join(chat.split()).casefold())[:16]
    spellings = grouped(example.data.columns, column_key)
    columns = {names[0]: example.data.columns[names[0]] for names in spellings}
    return replace(example, group=group, data=example.data._replace(columns=columns))


def _stratified(
    items: Sequence[T],
    label: Callable[[T], str],
    size: int,
    seed: int,
    rank_by: Callable[[T], str] | None,
) -> tuple[list[T], list[T]]:
    """Split by position, or with `stable_split` by a hash of the text that `rank_by` gives."""
    order = shuffled(range(len(items)), seed)
    if rank_by:
        order.sort(key=lambda index: _sha256(f"{seed} {rank_by(items[index])}"))
    spare = [
        ((rank + 0.5) / len(members), index)
        for members in grouped(order, lambda index: label(items[index]))
        for rank, index in enumerate(members[:-1])
    ]
    spare.sort(key=lambda entry: entry[0])
    held_out = [index for _, index in spare[:size]]
    taken = set(held_out)
    train = [index for index in order if index not in taken]
    return [items[index] for index in train], [items[index] for index in held_out]


def _reloaded(task: Task[Any], **changes: object) -> Task[Any]:
    """Return the task loaded with other arguments, as when a cap has left rows out."""
    if all(getattr(task.config, name) == value for name, value in changes.items()):
        return task
    return type(task)(**{**task.config.model_dump(exclude_unset=True), **changes})


def _in_file_order(task: Task[Any], has_eval_file: bool) -> Splits:
    """Return the examples of the main file and of the eval file, before any split."""
    train = [*task.examples("train"), *task.set_aside]
    if has_eval_file:
        return _by_position(train), _by_position(task.examples("eval"))
    return _by_position(train + task.examples("eval")), []


def _renamed_if_stable(held_out: list[Example], arguments: Arguments) -> list[Example]:
    if not arguments.get("stable_split"):
        return held_out
    return sorted(named_by_content(held_out), key=lambda example: example.id)


def _by_position(examples: Iterable[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: example.position)


def _named(examples: Iterable[Example], prefix: str) -> list[Example]:
    return [replace(example, id=f"{prefix}-{example.position}") for example in examples]


def _joined(lists: Iterable[list[T]]) -> list[T]:
    return list(chain.from_iterable(lists))


def _sha256(text: str) -> str:
    return sha256(text.encode()).hexdigest()
