"""What tasks with a fixed set of labels share."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from guessgym.data.label_warnings import warn_of_doubtful_labels
from guessgym.data.labels import LabelSet
from guessgym.data.splits import stratified_split
from guessgym.data.tables import Row
from guessgym.errors import InputError, first_few, warn
from guessgym.replies import read_answer
from guessgym.task import ConfigT, Example, Task, TaskConfig

# verifiers' command line hands a mapping over as JSON text.
LevelRewards = Annotated[
    dict[str, float] | None, BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)
]


class SplitConfig(TaskConfig):
    stable_split: bool = Field(False, description="added rows move few others between the splits")


class LabelTask(Task[ConfigT]):
    """A task whose answer is one of `labels`, which `load` sets."""

    labels: LabelSet

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if isinstance(self.config, SplitConfig) and self.config.stable_split:
            self._splits["eval"] = _named_by_text(self._splits["eval"])

    def use_labels(self, labels: LabelSet) -> None:
        self.labels, self.candidates = labels, labels.names
        warn_of_doubtful_labels(labels)

    def match(self, example: Example, reply: str) -> tuple[str, bool]:
        """The guess, in its label's own spelling if it names one, and whether it is right."""
        answer = read_answer(reply, self.answer_tag)
        label = self.labels.match(answer)
        return label or answer, label == example.answer

    def without_eval_texts(self, train: list[Example], held_out: list[Example]) -> list[Example]:
        seen = {example.text for example in held_out}
        self.set_aside = [example for example in train if example.text in seen]
        if self.set_aside:
            warn(f"Removed {len(self.set_aside)} train rows whose text is also in eval.")
        return [example for example in train if example.text not in seen]


class LevelledLabelTask(LabelTask[ConfigT]):
    """A right answer earns its level's multiplier, which `load` sets."""

    weights = {"exact_match_weighted": 1.0, "exact_match": 0.0, "format_reward": 0.05}
    multipliers: dict[str, float]

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        guess, right = self.match(example, reply)
        return guess, {
            "exact_match_weighted": self.multipliers.get(example.level, 1.0) if right else 0.0,
            "exact_match": float(right),
            "format_reward": float(bool(guess)),
        }

    def max_reward(self, example: Example) -> float:
        return self.multipliers.get(example.level, 1.0) + self.weights["format_reward"]


def labelled(rows: Iterable[Row], *label_columns: str) -> Iterator[tuple[int, Row, str]]:
    """Each row that has a label, with its position among all rows. The others are counted."""
    position, skipped = 0, []
    for position, row in enumerate(rows, 1):
        if label := row.label(*label_columns):
            yield position, row, label
        else:
            skipped.append(row.where)
    if skipped and len(skipped) == position:
        raise InputError(f"{skipped[0]}: neither this row nor any other has a label.")
    if skipped:
        warn(f"Skipped {len(skipped)} rows with no label: {first_few(skipped, 3)}.")


def split_by_label(
    examples: Sequence[Example], test_size: float, seed: int, stable: bool = False
) -> tuple[list[Example], list[Example]]:
    eval_size = max(round(len(examples) * test_size), 1)
    text = (lambda example: example.text) if stable else None
    return stratified_split(examples, lambda example: example.answer, eval_size, seed, text)


def text_group(text: str) -> str:
    """Copies of one text are one observation, whichever rows hold them."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _named_by_text(examples: list[Example]) -> list[Example]:
    """`compare` pairs examples by id, and `-n` takes the first: neither may go by position."""
    copies, named = Counter[str](), []
    for example in examples:
        name = text_group(example.text)
        copies[name] += 1
        named.append(replace(example, id=f"{name}-{copies[name]}/{example.level}"))
    return sorted(named, key=lambda example: example.id)
