"""What tasks with a fixed set of labels share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

from guessgym.data.copies import fingerprint
from guessgym.data.label_warnings import warn_of_doubtful_labels
from guessgym.data.labels import LabelSet
from guessgym.data.splits import hold_out, in_hash_order
from guessgym.data.tables import Row
from guessgym.errors import InputError, first_few, warn
from guessgym.replies import read_answer
from guessgym.task import MAY_BE_JSON, ConfigT, Example, Task, separate_copies

LevelRewards = Annotated[dict[str, float] | None, MAY_BE_JSON]


class LabelTask(Task[ConfigT]):
    """A task whose answer is one of `labels`, which `load` sets."""

    labels: LabelSet

    def use_labels(self, labels: LabelSet) -> None:
        """Make these the task's labels, and warn of any that look like slips."""
        self.labels = labels
        self.candidates = labels.names
        warn_of_doubtful_labels(labels)

    def match(self, example: Example, reply: str) -> tuple[str, bool]:
        """Return the guess, spelt as the label that it names, and whether it is right."""
        answer = read_answer(reply, self.answer_tag)
        label = self.labels.match(answer)
        return label or answer, label == example.answer

    def split_examples(
        self, examples: Sequence[Example], given_eval: Sequence[Example], share: float, seed: int
    ) -> tuple[list[Example], list[Example]]:
        """Return train and eval in a seeded order, with no copy on both sides.

        Eval is `given_eval` if the user gave one, and else that share of the examples.
        """
        if not given_eval:
            size = max(round(len(examples) * share), 1)
            return hold_out(examples, size, seed, _known_by, lambda example: example.answer)
        train, self.set_aside = separate_copies(examples, given_eval)
        return (
            in_hash_order(train, seed, lambda example: example.cluster),
            in_hash_order(given_eval, seed, lambda example: example.cluster),
        )


class LevelledLabelTask(LabelTask[ConfigT]):
    """A task in which a right answer earns its level's multiplier, which `load` sets."""

    weights = {"exact_match_weighted": 1.0, "exact_match": 0.0, "format_reward": 0.05}
    multipliers: dict[str, float]

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Match the guess to a label, and weigh a right one by its level."""
        guess, right = self.match(example, reply)
        return guess, {
            "exact_match_weighted": self.multipliers.get(example.level, 1.0) if right else 0.0,
            "exact_match": float(right),
            "format_reward": float(bool(guess)),
        }

    def max_reward(self, example: Example) -> float:
        """Return the level's multiplier plus the reward for the format."""
        return self.multipliers.get(example.level, 1.0) + self.weights["format_reward"]


def labelled(rows: Iterable[Row], *label_columns: str) -> Iterator[tuple[int, Row, str]]:
    """Yield each row that has a label, with its position among all rows. Warn of the others."""
    position = 0
    skipped = []
    for position, row in enumerate(rows, 1):
        label = row.label(*label_columns)
        if label:
            yield position, row, label
        else:
            skipped.append(row.where)
    if skipped and len(skipped) == position:
        raise InputError(f"{skipped[0]}: neither this row nor any other has a label.")
    if skipped:
        warn(f"Skipped {len(skipped)} rows with no label: {first_few(skipped, 3)}.")


def labelled_example(
    id_prefix: str, position: int, text: str, label: str, level: str, where: str
) -> Example:
    """Make a row's example. Copies of one text are one observation, so they share a group."""
    group = fingerprint(text)
    return Example(
        f"{id_prefix}-{position}",
        text,
        label,
        level,
        group,
        where=where,
        position=position,
    )


def _known_by(example: Example) -> tuple[str, ...]:
    """Return `fingerprints_of` a labelled example, without hashing its text a second time."""
    return example.fingerprints or (example.group,)
