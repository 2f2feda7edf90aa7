"""Answer questions about events that have since resolved."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from futurex_past.answers import AnswerKey
from futurex_past.questions import GOLD_COLUMNS, TEXT_COLUMNS, Question, read_question
from guessgym.data.copies import fingerprint, short_hash
from guessgym.data.hub import hub_rows
from guessgym.data.splits import capped, hold_out, in_hash_order
from guessgym.data.tables import Columns, Row, stream_rows
from guessgym.errors import InputError, first_few, warn
from guessgym.replies import last_tag, split_reasoning
from guessgym.task import Example, PathText, Task, TaskConfig, fingerprints_of, named_by_content

_TRAINING_TEST_SIZE = 0.2


class FutureXPastConfig(TaskConfig):
    """The arguments of `FutureXPast`."""

    data_dir: PathText | None = Field(None, description="Parquet shards; wins over the hub")
    dataset_name: str = Field("futurex-ai/Futurex-Past", description="data set on the hub")
    dataset_split: str = Field("train", description="its split")
    use_think: bool = Field(True, description="format needs reasoning")
    num_train_examples: int = Field(-1, ge=-1, description="-1 for all")
    num_eval_examples: int = Field(-1, ge=-1, description="held out; with -1 eval mirrors train")
    test_size: float | None = Field(
        None, gt=0, lt=1, description="share held out if num_eval_examples is -1"
    )
    filter_levels: list[Annotated[int, Field(ge=1, le=4)]] | None = Field(
        None, description="keep these of the levels 1 to 4"
    )
    mcq_only: bool | None = Field(None, description="true: only multiple choice; false: none")
    lowercase_compare: bool = Field(False, description="ignore case")
    strip_whitespace_compare: bool = Field(True, description="trim the answer")
    seed: int = Field(42, description="split and shuffle")
    encoding: str | None = Field(None, description="of text files, such as iso8859-2")


class _Resolution(NamedTuple):
    """The `data` of an example: how its event resolved, and the answers on offer."""

    key: AnswerKey
    choices: Sequence[str]


class FutureXPast(Task[FutureXPastConfig]):
    """Answer questions about events that have since resolved."""

    config_class = FutureXPastConfig
    weights = {"exact_match": 1.0, "format_reward": 0.2}

    @classmethod
    def training_defaults(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Hold rows out, since a run must not be scored on what it trained on."""
        return {"test_size": _TRAINING_TEST_SIZE}

    def load(self) -> tuple[list[Example], list[Example]]:
        """Read the questions, and hold some out if an argument asks for it."""
        config = self.config
        reasoning = "Reason inside <think></think>, then give" if config.use_think else "Give"
        self.instructions = (
            f"Predict the outcome of the event. {reasoning} your answer inside <answer></answer>. "
            "Separate the items of a ranking by commas, in order."
        )
        examples = in_hash_order(self._examples(), config.seed, lambda example: example.text)
        if config.num_eval_examples >= 0:
            return self._split(examples, config.num_eval_examples, "num_eval_examples")
        if config.test_size:
            size = max(round(len(examples) * config.test_size), 1)
            return self._split(examples, size, "test_size")
        warn("Eval mirrors train, so its scores are not held out. Set num_eval_examples.")
        self._warn_if_short("num_train_examples", len(examples))
        train = named_by_content(capped(examples, config.num_train_examples))
        if len(train) < len(examples):
            self.eval_size_argument = "num_train_examples"
        return train, train

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Match the answer to the gold one, and check that reasoning came first."""
        visible, reasoned = split_reasoning(reply)
        written = last_tag(visible, self.answer_tag) or ""
        answer = written.strip()
        guess = answer if self.config.strip_whitespace_compare else written
        return guess, {
            "exact_match": float(guess == answer and example.data.key.matches(answer)),
            "format_reward": float(bool(answer) and (reasoned or not self.config.use_think)),
        }

    def reply(self, answer: str) -> str:
        """Return a well-formed reply, with a line of reasoning if the format needs one."""
        reasoning = "<think>I pick the likeliest.</think>" if self.config.use_think else ""
        return reasoning + super().reply(answer)

    def blind_answers(self, example: Example, rng: random.Random) -> Sequence[str]:
        """Return the question's options, or a random number if it has none."""
        choices: Sequence[str] = example.data.choices
        return choices or [str(rng.randrange(1000))]

    def flaw(self, example: Example) -> str | None:
        """Say so if the question's options do not offer its gold answer."""
        key, choices = example.data
        offered = key.names_options if key.options else any(map(key.matches, choices))
        if offered or not choices:
            return None
        return f"its options ({', '.join(choices)}) do not offer the gold answer {key.written!r}"

    def _split(
        self, examples: list[Example], size: int, size_argument: str
    ) -> tuple[list[Example], list[Example]]:
        """Hold out `size` examples first, and cap what is left for train."""
        config = self.config
        train: list[Example] = []
        held_out = examples
        if size < len(examples):
            self.eval_size_argument = size_argument
            train, held_out = hold_out(examples, size, config.seed, fingerprints_of)
        self._warn_if_short("num_eval_examples", len(held_out))
        self._warn_if_short("num_train_examples", len(train), f"lower {size_argument}")
        return capped(train, config.num_train_examples), named_by_content(held_out[:size])

    def _warn_if_short(self, argument: str, left: int, *remedies: str) -> None:
        """Warn if the argument asks for more rows than are left, and say how to get more."""
        asked = getattr(self.config, argument)
        if asked <= left:
            return
        ways = list(remedies)
        for name in ("filter_levels", "mcq_only"):
            if getattr(self.config, name) is not None:
                ways.append(f"leave out {name}")
        ways.append("give more data")
        warn(f"{argument}={asked}, but {left} rows are left. For more, {', or '.join(ways)}.")

    def _rows(self) -> list[Row]:
        """Read the split's rows from `data_dir`, or else from the hub."""
        config = self.config
        if not config.data_dir:
            return hub_rows(config.dataset_name, config.dataset_split, "data_dir")
        path = Path(config.data_dir).expanduser()
        shards = _shards_in(path, config.dataset_split) if path.is_dir() else [path]
        if not path.exists() or not shards:
            raise InputError(f"{path}: no Parquet files of the {config.dataset_split} split.")
        columns = Columns([TEXT_COLUMNS, GOLD_COLUMNS])
        return [row for shard in shards for row in stream_rows(shard, columns, config.encoding)]

    def _examples(self) -> list[Example]:
        """Return an example for each resolved question that passes the filters."""
        examples = []
        unresolved = []
        for position, row in enumerate(self._rows(), 1):
            question = read_question(row)
            if not question.gold:
                unresolved.append(row.where)
            elif self._passes_filters(question):
                examples.append(self._example(question, position, row.where))
        if unresolved:
            warn(f"Skipped {len(unresolved)} rows with no gold answer: {first_few(unresolved, 3)}.")
        if not examples:
            raise InputError("No question is left. Check the data, filter_levels and mcq_only.")
        return examples

    def _passes_filters(self, question: Question) -> bool:
        config = self.config
        if config.mcq_only is not None and config.mcq_only != bool(question.options):
            return False
        return not config.filter_levels or question.level in map(str, config.filter_levels)

    def _example(self, question: Question, position: int, where: str) -> Example:
        key = AnswerKey(question.gold, question.options, self.config.lowercase_compare)
        fingerprints = [fingerprint(question.text)]
        if question.id:  # one id is one question, asked on several dates
            fingerprints.append(short_hash(f"FutureX question {question.id}"))
        return Example(
            f"{question.id or 'row'}-{position}",
            question.text,
            key.written,
            question.level,
            group=question.id,
            data=_Resolution(key, list(question.options) or question.alternatives),
            where=where,
            position=position,
            fingerprints=tuple(fingerprints),
        )


def _shards_in(folder: Path, split: str) -> list[Path]:
    """Return the split's Parquet files. If none is named for train, all of them are train's."""
    shards = sorted(folder.rglob("[!.]*.parquet"))
    named = [file for file in shards if file.name.startswith(split) or file.parent.name == split]
    if not named and split == "train":
        return shards
    return named
