"""What old versions stored, brought up to date. No other module knows of them."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import chain
from typing import Any, TypeVar

from guessgym.calls import as_text
from guessgym.data.splits import capped, grouped, shuffled
from guessgym.data.tables import column_key
from guessgym.errors import DataWarning
from guessgym.game import digest
from guessgym.jobs.rows import read_examples
from guessgym.task import Example, Task, named_by_content

T = TypeVar("T")
Splits = tuple[list[Example], list[Example]]
Arguments = Mapping[str, Any]

_BEER_CLASSES = ("czech_beer_brand_name.task.CzechBeer", "czech_beer_hints.task.CzechBeerHints")
_BEER_EVAL_SIZE = 40
_BEER_LEVELS = "detailed,short,brief,minimal"
_MOST_HELD_OUT = 200  # of a job or of reasoning-gym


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
