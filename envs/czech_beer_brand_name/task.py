"""Name the brand from a description of the bottle."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import Field, field_validator

from czech_beer_brand_name.mentions import find_mentions
from czech_beer_brand_name.rows import LEVEL_COLUMNS, BeerRow, read_rows
from guessgym.data.labels import LabelSet
from guessgym.data.splits import hold_out, in_hash_order
from guessgym.errors import InputError, first_few, unknown, warn
from guessgym.label_task import LabelTask
from guessgym.task import (
    CommaList,
    Example,
    PathText,
    TaskConfig,
    named_by_content,
    separate_copies,
)

STARTER_SET = Path(__file__).with_name("starter.jsonl")
_STARTER_TRAINING_EVAL_SIZE = 100  # five rows a brand


class BeerDataConfig(TaskConfig):
    """The arguments that both beer tasks take."""

    dataset_path: PathText = Field("", description="rows to use; empty for the starter set")
    eval_dataset_path: PathText = Field("", description="a separate eval file")
    eval_size: int = Field(40, ge=0, description="rows held out when there is no eval file")
    include_candidates: bool = Field(True, description="list the brands in the prompt")
    seed: int = Field(7, description="split and shuffle")
    wrong_answer_penalty: float = Field(-0.1, description="for a wrong or unreadable answer")
    format_reward_weight: float = Field(0.0, description="weight of format_reward")
    answer_tag: str = Field(
        "guess", pattern=r"^\w[\w.:-]*$", description="tag that holds the answer"
    )
    encoding: str | None = Field(None, description="of text files, such as iso8859-2")


class CzechBeerConfig(BeerDataConfig):
    """The arguments of `CzechBeer`."""

    description_levels: CommaList = Field(
        "detailed,short,brief", description="any of detailed,short,brief,minimal"
    )
    detailed_level_reward: float = Field(1.0, description="for a right answer at this level")
    short_level_reward: float = Field(1.0, description="for a right answer at this level")
    brief_level_reward: float = Field(1.0, description="for a right answer at this level")
    minimal_level_reward: float = Field(1.0, description="for a right answer at this level")

    @field_validator("description_levels")
    @classmethod
    def _known_levels(cls, written: str) -> str:
        levels = [level.strip().lower() for level in written.split(",") if level.strip()]
        if not levels:
            raise unknown("level", written, LEVEL_COLUMNS)
        for level in levels:
            if level not in LEVEL_COLUMNS:
                raise unknown("level", level, LEVEL_COLUMNS)
        return ",".join(dict.fromkeys(levels))


BeerConfigT = TypeVar("BeerConfigT", bound=BeerDataConfig)


class BeerTask(LabelTask[BeerConfigT]):
    """The data, split, prompt and scoring that the beer tasks share."""

    success_metric = "brand_exact_match"
    training_settings: ClassVar[Mapping[str, Any]] = {
        "word_dropout": 0.55,
        "word_dropout_ramp": 0.3,
        "lora_layers": 15,
        "prefix_cache_mb": 600,  # for eval's prompts: varied text is seldom met again
    }

    @abstractmethod
    def multiplier(self, example: Example) -> float:
        """Return what a right answer earns."""

    @abstractmethod
    def examples_of(self, row: BeerRow) -> list[Example]:
        """Return the examples that a row gives."""

    @classmethod
    def training_defaults(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Hold out more of the starter set, for a narrower interval."""
        return {} if arguments.get("dataset_path") else {"eval_size": _STARTER_TRAINING_EVAL_SIZE}

    def read_and_split(self) -> tuple[list[BeerRow], list[BeerRow]]:
        """Return the train and eval rows, and set the labels, weights and instructions."""
        config = self.config
        if config.dataset_path:
            rows = read_rows(config.dataset_path, config.encoding)
        else:
            rows = read_rows(STARTER_SET)
        held_out = []
        if config.eval_dataset_path:
            held_out = read_rows(config.eval_dataset_path, config.encoding)
        self.use_labels(LabelSet((row.brand, row.aliases, row.where) for row in rows + held_out))

        self.answer_tag = config.answer_tag
        self.weights = {
            "brand_exact_match_weighted": 1.0,
            "brand_exact_match": 0.0,
            "format_reward": config.format_reward_weight,
        }
        brands = f"Brands: {', '.join(self.candidates)}.\n" if config.include_candidates else ""
        self.instructions = (
            "Name the Czech beer brand from a description of its bottle.\n"
            f"{brands}Reply as <{self.answer_tag}>brand</{self.answer_tag}>."
        )
        if not held_out:
            return self._split(rows)
        return (
            in_hash_order(rows, config.seed, lambda row: row.fingerprints[0]),
            in_hash_order(held_out, config.seed, lambda row: row.fingerprints[0]),
        )

    def splits_of(
        self, train_rows: list[BeerRow], eval_rows: list[BeerRow]
    ) -> tuple[list[Example], list[Example]]:
        """Return the examples of both sides. Train rows that copy an eval row are set aside."""
        train = [example for row in train_rows for example in self.examples_of(row)]
        held_out = [example for row in eval_rows for example in self.examples_of(row)]
        train, self.set_aside = separate_copies(train, held_out)
        return train, named_by_content(held_out)

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Pay the multiplier for the right brand, and the penalty for anything else."""
        guess, right = self.match(example, reply)
        weighted = self.multiplier(example) if right else self.config.wrong_answer_penalty
        return guess, {
            "brand_exact_match_weighted": weighted,
            "brand_exact_match": float(right),
            "format_reward": float(bool(guess)),
        }

    def leak(self, example: Example) -> str | None:
        """Return the first mention of the brand in the description, if there is one."""
        spans = find_mentions(example.text, self.labels.spellings[example.answer])
        return example.text[slice(*spans[0])] if spans else None

    def max_reward(self, example: Example) -> float:
        """Return the multiplier plus the reward for the format."""
        return self.multiplier(example) + self.config.format_reward_weight

    def _split(self, rows: list[BeerRow]) -> tuple[list[BeerRow], list[BeerRow]]:
        """Hold out `eval_size` rows, or warn that the file cannot spare as many."""
        config = self.config
        size = config.eval_size
        if "eval_size" not in config.model_fields_set:
            size = min(size, len(rows) // 2)  # the default must not take most of a small file
        train, held_out = hold_out(
            rows,
            size,
            config.seed,
            lambda row: row.fingerprints,
            lambda row: self.labels[row.brand],
        )
        if len(held_out) >= size:
            self.eval_size_argument = "eval_size"
            why = "the default takes at most half. Give eval_size to hold out more"
        else:
            why = (
                f"each of its {len(self.candidates)} brands stays in train. Rows that share a "
                "description stay together"
            )
        if len(held_out) < config.eval_size:
            warn(
                f"eval_size reduced from {config.eval_size} to {len(held_out)}: the file has "
                f"{len(rows)} rows, and {why}."
            )
        return train, held_out


class CzechBeer(BeerTask[CzechBeerConfig]):
    """Name a Czech beer from a description of its bottle."""

    config_class = CzechBeerConfig
    training_settings: ClassVar[Mapping[str, Any]] = {
        **BeerTask.training_settings,
        "max_steps": 360,
    }
    gymnasium_defaults: ClassVar[Mapping[str, Any]] = {
        "short_level_reward": 1.25,
        "brief_level_reward": 1.5,
        "minimal_level_reward": 2.0,
        "format_reward_weight": 0.05,
    }

    def load(self) -> tuple[list[Example], list[Example]]:
        """Read the rows, split them, and make an example of each level."""
        config = self.config
        self._multipliers = {
            level: getattr(config, f"{level}_level_reward") for level in LEVEL_COLUMNS
        }
        rows, held_out = self.read_and_split()
        self._warn_of_missing_levels(rows + held_out)
        return self.splits_of(rows, held_out)

    def multiplier(self, example: Example) -> float:
        """Return the reward of the example's level."""
        return float(self._multipliers[example.level])

    def examples_of(self, row: BeerRow) -> list[Example]:
        """Return one example for each level in use that the row has."""
        brand = self.labels[row.brand]
        return [
            row.example(f"{row.id}/{level}", row.descriptions[level], brand, level)
            for level in self.config.description_levels.split(",")
            if level in row.descriptions
        ]

    def _warn_of_missing_levels(self, rows: list[BeerRow]) -> None:
        levels = self.config.description_levels.split(",")
        lacking = {level: sum(level not in row.descriptions for row in rows) for level in levels}
        if all(count == len(rows) for count in lacking.values()):
            columns = first_few(LEVEL_COLUMNS[level] for level in levels)
            first = min(rows, key=lambda row: row.position)
            raise InputError(f"{first.where}: neither this row nor any other has {columns}.")
        counts = [f"{count} lack {level}" for level, count in lacking.items() if count]
        if counts:
            warn(f"Of {len(rows)} rows, {', '.join(counts)}; they give no example at that level.")
