"""The audit's checks of the rows: their labels, and copies between train and eval."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from guessgym.data.copies import fingerprint
from guessgym.data.splits import grouped
from guessgym.evaluation.classical import best_single_word, near_duplicates
from guessgym.evaluation.findings import MAX_EXAMPLES_CHECKED, Finding, row_name
from guessgym.evaluation.similar_photos import similar_photos
from guessgym.game import Game
from guessgym.task import SPLITS, Example, Task, fingerprints_of

_NEAR_DUPLICATE_SHARE = 0.02  # Any real corpus has a few, so less of eval is only a warning.
_CONTRADICTING_ROWS_NAMED = 4
_HIGH_ACCURACY = 0.75  # A trivial rule that scores this much is worth a warning.
_SHORTCUT_MARGIN = 0.1  # A word is a shortcut only if it beats the commonest label by this much.


def data_findings(game: Game, most_rows: int | None = None) -> Iterator[Finding]:
    """Yield what is wrong with the first `most_rows` rows of each split, without playing them."""
    for split in SPLITS:
        if not game.size(split):
            yield Finding("empty", True, f"The {split} split is empty")
    if game.rows is None or not game.has_examples:
        return

    train = list(game.rows.train[:most_rows])
    held_out = list(game.rows.eval[:most_rows])
    task = game.task
    if task is None:
        # A job's prompts are often meant to differ in one word.
        yield from _copied_texts(_openings(train), _openings(held_out), are_defects=False)
        return
    if not game.labels:
        yield Finding("labels", False, "There are no labels, so checks that need them are skipped")
        yield from _copied_texts(train, held_out, are_defects=True)
        return

    distinct = list({example.id: example for example in train + held_out}.values())
    yield from _unpaid_gold(task, distinct)
    yield from _leaks(task, distinct)
    yield from _flaws(task, distinct)
    yield from _contradictions([*distinct, *task.set_aside])
    if task.shows_photos:
        yield from _copied_photos(train, held_out)
    else:
        yield from _copied_texts(train, held_out, are_defects=True)
    if task.candidates and train and held_out:
        yield from _imbalance(train, held_out)
        if not task.shows_photos:
            yield from _shortcut(train, held_out)


def _openings(examples: Sequence[Example]) -> list[Example]:
    """Leave out the later turns of chats, whose last words, such as "Yes", may well recur."""
    return [
        example for example in examples if fingerprint(example.text) in fingerprints_of(example)
    ]


def _unpaid_gold(task: Task[Any], examples: Sequence[Example]) -> Iterator[Finding]:
    rows = [
        row_name(example)
        for example in examples
        if example.answer and not _gold_earns_maximum(task, example)
    ]
    if rows:
        yield Finding("gold", True, f"{len(rows)} gold answers miss the maximum", rows)


def _gold_earns_maximum(task: Task[Any], example: Example) -> bool:
    score = task.score(example, task.gold_reply(example))
    success = score.metrics.get(task.success_metric, 1)
    return success == 1 and score.reward > task.max_reward(example) - 1e-9


def _leaks(task: Task[Any], examples: Sequence[Example]) -> Iterator[Finding]:
    """Find the texts that give away their own answer."""
    rows = []
    for example in examples:
        word = task.leak(example)
        if word:
            rows.append(f"{row_name(example)} says {word!r}")
    if rows:
        is_defect = len(rows) > task.natural_leak_share * len(examples)
        yield Finding("leak", is_defect, f"{len(rows)} texts name their own answer", rows)


def _flaws(task: Task[Any], examples: Sequence[Example]) -> Iterator[Finding]:
    """Find the rows that the task itself objects to."""
    rows = []
    for example in examples:
        flaw = task.flaw(example)
        if flaw:
            rows.append(f"{row_name(example)}: {flaw}")
    if rows:
        yield Finding("flaw", False, f"{len(rows)} rows are flawed", rows)


def _contradictions(examples: Sequence[Example]) -> Iterator[Finding]:
    """Find the texts that have more than one answer."""
    rows = []
    for same_text in grouped(examples, lambda example: example.text):
        if len({example.answer for example in same_text}) > 1:
            named = same_text[:_CONTRADICTING_ROWS_NAMED]
            rows.append(" / ".join(f"{row_name(each)} is {each.answer!r}" for each in named))
    if rows:
        yield Finding("contradiction", True, f"{len(rows)} texts have several answers", rows)


def _copied_texts(
    train: Sequence[Example], held_out: Sequence[Example], are_defects: bool
) -> Iterator[Finding]:
    """Find the eval texts that train has too, apart from case and spacing, or nearly has."""
    in_train = {fingerprint(example.text): example for example in train}
    copies = []
    others = []
    for example in held_out:
        original = in_train.get(fingerprint(example.text))
        if original:
            copies.append(f"{row_name(example)} = {row_name(original)}")
        else:
            others.append(example)
    if copies:
        message = f"{len(copies)} eval texts are also in train"
        yield Finding("duplicate", are_defects, message, copies)

    others = others[:MAX_EXAMPLES_CHECKED]
    near = [_alike(copy, original) for copy, original in near_duplicates(train, others)]
    if near:
        are_many = len(near) >= _NEAR_DUPLICATE_SHARE * len(others)
        message = f"{len(near)} of {len(others)} eval texts nearly copy one in train"
        yield Finding("near_duplicate", are_defects and are_many, message, near)


def _copied_photos(train: Sequence[Example], held_out: Sequence[Example]) -> Iterator[Finding]:
    rows = [_alike(copy, original) for copy, original in similar_photos(train, held_out)]
    if rows:
        message = f"{len(rows)} eval photos are the same as one in train, or nearly"
        yield Finding("near_duplicate", True, message, rows)


def _alike(copy: Example, original: Example) -> str:
    return f"{row_name(copy)} ~ {row_name(original)}"


def _imbalance(train: Sequence[Example], held_out: Sequence[Example]) -> Iterator[Finding]:
    """Find a label that is too common, and labels that train lacks."""
    train_counts = Counter(example.answer for example in train)
    eval_counts = Counter(example.answer for example in held_out)
    [(commonest, _)] = train_counts.most_common(1)
    accuracy = eval_counts[commonest] / len(held_out)
    if len(train_counts) == 1:
        yield Finding("balance", True, f"Train has the one label {commonest!r}")
    elif accuracy >= _HIGH_ACCURACY:
        yield Finding("balance", False, f"Always answering {commonest!r} scores {accuracy:.3f}")

    unseen = [row_name(example) for example in held_out if example.answer not in train_counts]
    if unseen:
        yield Finding("balance", False, "Eval has labels that train lacks", unseen)


def _shortcut(train: Sequence[Example], held_out: Sequence[Example]) -> Iterator[Finding]:
    """Find a single word that predicts the label."""
    eval_counts = Counter(example.answer for example in held_out)
    majority = max(eval_counts.values()) / len(held_out)
    word, accuracy = best_single_word(train, held_out)
    if accuracy >= max(_HIGH_ACCURACY, majority + _SHORTCUT_MARGIN):
        message = f"Asking only whether the text contains {word!r} scores {accuracy:.3f}"
        yield Finding("shortcut", False, message)
