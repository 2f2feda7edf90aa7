"""Answer questions about events that have since resolved."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from futurex_past.answers import AnswerKey
from futurex_past.questions import GOLD_COLUMNS, TEXT_COLUMNS, read_question
from guessgym.data.hub import hub_rows
from guessgym.data.splits import capped, grouped, shuffled
from guessgym.data.tables import Columns, Row, stream_rows
from guessgym.errors import InputError, first_few, warn
from guessgym.replies import last_tag, split_reasoning
from guessgym.task import Example, PathText, Task, TaskConfig


class FutureXPastConfig(TaskConfig):
    data_dir: PathText | None = Field(None, description="Parquet shards; wins over the hub")
    dataset_name: str = Field("futurex-ai/Futurex-Past", description="data set on the hub")
    dataset_split: str = Field("train", description="its split")
    use_think: bool = Field(True, description="format needs reasoning")
    num_train_examples: int = Field(-1, ge=-1, description="-1 for all")
    num_eval_examples: int = Field(-1, ge=-1, description="held out; with -1 eval mirrors train")
    filter_levels: list[Annotated[int, Field(ge=1, le=4)]] | None = Field(
        None, description="keep these of the levels 1 to 4"
    )
    mcq_only: bool | None = Field(None, description="true: only multiple choice; false: none")
    lowercase_compare: bool = Field(False, description="ignore case")
    strip_whitespace_compare: bool = Field(True, description="trim the answer")
    seed: int = Field(42, description="split and shuffle")
    encoding: str | None = Field(None, description="of text files, such as iso8859-2")


class _Resolution(NamedTuple):
    key: AnswerKey
    choices: Sequence[str]


class FutureXPast(Task[FutureXPastConfig]):
    """Answer questions about events that have since resolved."""

    config_class = FutureXPastConfig
    weights = {"exact_match": 1.0, "format_reward": 0.2}

    def load(self) -> tuple[list[Example], list[Example]]:
        config = self.config
        reasoning = "Reason inside <think></think>, then give" if config.use_think else "Give"
        self.instructions = (
            f"Predict the outcome of the event. {reasoning} your answer inside <answer></answer>. "
            "Separate the items of a ranking by commas, in order."
        )
        # One id is one question asked on several dates.
        questions = shuffled(grouped(self._examples(), lambda e: e.cluster), config.seed)
        examples = [example for question in questions for example in question]
        if config.num_eval_examples < 0:
            warn("Eval mirrors train, so its scores are not held out. Set num_eval_examples.")
            self._warn_if_short("num_train_examples", len(examples))
            train = capped(examples, config.num_train_examples)
            self.eval_size_argument = "num_train_examples" if len(train) < len(examples) else ""
            return train, train
        held_out, rest = examples[: config.num_eval_examples], examples[config.num_eval_examples :]
        self.eval_size_argument = "num_eval_examples" if rest else ""
        self._warn_if_short("num_eval_examples", len(held_out))
        seen = {key for example in held_out for key in (example.cluster, example.text)}
        train = [example for example in rest if seen.isdisjoint((example.cluster, example.text))]
        if len(train) < len(rest):
            warn(f"Removed {len(rest) - len(train)} train rows that ask a question of eval.")
        self._warn_if_short("num_train_examples", len(train), "lower num_eval_examples")
        return capped(train, config.num_train_examples), held_out

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        visible, reasoned = split_reasoning(reply)
        written = last_tag(visible, self.answer_tag) or ""
        answer = written.strip()
        guess = answer if self.config.strip_whitespace_compare else written
        return guess, {
            "exact_match": float(guess == answer and example.data.key.matches(answer)),
            "format_reward": float(bool(answer) and (reasoned or not self.config.use_think)),
        }

    def reply(self, answer: str) -> str:
        reasoning = "<think>I pick the likeliest.</think>" if self.config.use_think else ""
        return reasoning + super().reply(answer)

    def blind_answers(self, example: Example, rng: random.Random) -> Sequence[str]:
        choices: Sequence[str] = example.data.choices
        return choices or [str(rng.randrange(1000))]

    def flaw(self, example: Example) -> str | None:
        key, choices = example.data
        offered = key.names_options if key.options else any(map(key.matches, choices))
        if offered or not choices:
            return None
        return f"its options ({', '.join(choices)}) do not offer the gold answer {key.written!r}"

    def _warn_if_short(self, argument: str, left: int, *remedies: str) -> None:
        config = self.config
        if (asked := getattr(config, argument)) > left:
            filters = [n for n in ("filter_levels", "mcq_only") if getattr(config, n) is not None]
            ways = [*remedies, *(f"leave out {name}" for name in filters), "give more data"]
            warn(f"{argument}={asked}, but {left} rows are left. For more, {', or '.join(ways)}.")

    def _rows(self) -> list[Row]:
        config = self.config
        if not config.data_dir:
            return hub_rows(config.dataset_name, config.dataset_split, "data_dir")
        path = Path(config.data_dir).expanduser()
        shards = [path]
        if path.is_dir():
            shards = sorted(path.rglob("[!.]*.parquet"))
            split = config.dataset_split
            own = [s for s in shards if s.name.startswith(split) or s.parent.name == split]
            shards = own or (shards if split == "train" else [])
        if not path.exists() or not shards:
            raise InputError(f"{path}: no Parquet files of the {config.dataset_split} split.")
        columns = Columns([TEXT_COLUMNS, GOLD_COLUMNS])
        return [row for shard in shards for row in stream_rows(shard, columns, config.encoding)]

    def _examples(self) -> list[Example]:
        config = self.config
        levels = {str(level) for level in config.filter_levels or ()}
        examples, unresolved = [], []
        for position, row in enumerate(self._rows(), 1):
            question = read_question(row)
            if not question.gold:
                unresolved.append(row.where)
                continue
            wrong_kind = config.mcq_only is not None and config.mcq_only != bool(question.options)
            if wrong_kind or (levels and question.level not in levels):
                continue
            key = AnswerKey(question.gold, question.options, config.lowercase_compare)
            data = _Resolution(key, list(question.options) or question.alternatives)
            name = f"{question.id or 'row'}-{position}"
            examples.append(
                Example(
                    name, question.text, key.written, question.level, question.id, data, row.where
                )
            )
        if unresolved:
            warn(f"Skipped {len(unresolved)} rows with no gold answer: {first_few(unresolved, 3)}.")
        if not examples:
            raise InputError("No question is left. Check the data, filter_levels and mcq_only.")
        return examples
