"""Name the brand from a description of the bottle."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import Field, field_validator

from czech_beer_brand_name.mentions import find_mentions
from czech_beer_brand_name.rows import LEVEL_COLUMNS, BeerRow, read_rows
from guessgym.data.labels import LabelSet
from guessgym.data.splits import shuffled, stratified_split
from guessgym.errors import InputError, first_few, unknown, warn
from guessgym.label_task import LabelTask, SplitConfig
from guessgym.task import CommaList, Example, PathText

STARTER_SET = Path(__file__).with_name("starter.jsonl")
_STARTER_TRAINING_EVAL_SIZE = 100  # five rows a brand


class BeerDataConfig(SplitConfig):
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
        for level in levels or [written]:
            if level not in LEVEL_COLUMNS:
                raise unknown("level", level, LEVEL_COLUMNS)
        return ",".join(dict.fromkeys(levels))


BeerConfigT = TypeVar("BeerConfigT", bound=BeerDataConfig)


class BeerTask(LabelTask[BeerConfigT]):
    """The data, split, prompt and scoring that the beer tasks share."""

    success_metric = "brand_exact_match"
    training_settings: ClassVar[Mapping[str, Any]] = {
        "word_dropout": 0.3,
        "prefix_cache_mb": 600,  # for eval's prompts: varied text is seldom met again
    }

    @abstractmethod
    def multiplier(self, example: Example) -> float:
        """What a right answer earns."""

    @classmethod
    def training_defaults(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {} if arguments.get("dataset_path") else {"eval_size": _STARTER_TRAINING_EVAL_SIZE}

    def split_rows(self) -> tuple[list[BeerRow], list[BeerRow]]:
        config = self.config
        self.answer_tag = config.answer_tag
        self.weights = {
            "brand_exact_match_weighted": 1.0,
            "brand_exact_match": 0.0,
            "format_reward": config.format_reward_weight,
        }
        own, held = config.dataset_path, config.eval_dataset_path
        rows = read_rows(own, encoding=config.encoding) if own else read_rows(STARTER_SET)
        held_out = read_rows(held, "eval-", config.encoding) if held else []
        self.use_labels(LabelSet((row.brand, row.aliases, row.where) for row in rows + held_out))
        brands = f"Brands: {', '.join(self.candidates)}.\n" if config.include_candidates else ""
        self.instructions = (
            "Name the Czech beer brand from a description of its bottle.\n"
            f"{brands}Reply as {self.reply('brand')}."
        )
        return (rows, held_out) if held_out else self._split(rows)

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        guess, right = self.match(example, reply)
        weighted = self.multiplier(example) if right else self.config.wrong_answer_penalty
        return guess, {
            "brand_exact_match_weighted": weighted,
            "brand_exact_match": float(right),
            "format_reward": float(bool(guess)),
        }

    def leak(self, example: Example) -> str | None:
        spans = find_mentions(example.text, self.labels.spellings[example.answer])
        return example.text[slice(*spans[0])] if spans else None

    def max_reward(self, example: Example) -> float:
        return self.multiplier(example) + self.config.format_reward_weight

    def _split(self, rows: list[BeerRow]) -> tuple[list[BeerRow], list[BeerRow]]:
        config, asked = self.config, self.config.eval_size
        # The default must not take most of a small file.
        size = asked if "eval_size" in config.model_fields_set else min(asked, len(rows) // 2)
        text = (lambda row: row.descriptions["detailed"]) if config.stable_split else None
        train, held_out = stratified_split(
            rows, lambda row: self.labels[row.brand], size, config.seed, text
        )
        self.eval_size_argument = "eval_size" if len(held_out) == size else ""
        if len(held_out) < asked:
            why = (
                "the default takes at most half. Give eval_size to hold out more"
                if len(held_out) == size
                else f"each of its {len(self.candidates)} brands stays in train"
            )
            warn(
                f"eval_size reduced from {asked} to {len(held_out)}: the file has {len(rows)} "
                f"rows, and {why}."
            )
        return train, held_out


class CzechBeer(BeerTask[CzechBeerConfig]):
    """Name a Czech beer from a description of its bottle."""

    config_class = CzechBeerConfig
    training_settings: ClassVar[Mapping[str, Any]] = {
        **BeerTask.training_settings,
        "max_steps": 145,
        "learning_rate": 1e-2,
    }
    gymnasium_defaults: ClassVar[Mapping[str, Any]] = {
        "short_level_reward": 1.25,
        "brief_level_reward": 1.5,
        "minimal_level_reward": 2.0,
        "format_reward_weight": 0.05,
    }

    def load(self) -> tuple[list[Example], list[Example]]:
        config = self.config
        self._multipliers = {
            level: getattr(config, f"{level}_level_reward") for level in LEVEL_COLUMNS
        }
        rows, held_out = self.split_rows()
        self._warn_of_missing_levels(rows + held_out)
        return self._examples(rows), self._examples(held_out)

    def multiplier(self, example: Example) -> float:
        return float(self._multipliers[example.level])

    def _warn_of_missing_levels(self, rows: list[BeerRow]) -> None:
        levels = self.config.description_levels.split(",")
        lacking = {level: sum(level not in row.descriptions for row in rows) for level in levels}
        if all(count == len(rows) for count in lacking.values()):
            columns = first_few(LEVEL_COLUMNS[level] for level in levels)
            raise InputError(f"{rows[0].where}: neither this row nor any other has {columns}.")
        if counts := [f"{count} lack {level}" for level, count in lacking.items() if count]:
            warn(f"Of {len(rows)} rows, {', '.join(counts)}; they give no example at that level.")

    def _examples(self, rows: list[BeerRow]) -> list[Example]:
        return [
            Example(
                f"{row.id}/{level}", text, self.labels[row.brand], level, row.id, where=row.where
            )
            for row in shuffled(rows, self.config.seed)
            for level in self.config.description_levels.split(",")
            if (text := row.descriptions.get(level))
        ]
