"""Estimate a country's GDP from features of its night-light image."""

import math
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from finalyser_nighttime_lights.amounts import read_amount
from finalyser_nighttime_lights.features import measure_all
from finalyser_nighttime_lights.gdp import read_gdp
from guessgym.data.splits import capped, grouped, shuffled
from guessgym.errors import InputError, first_few, warn
from guessgym.task import Example, PathText, Task, TaskConfig

_IMAGE_NAME = re.compile(r"([A-Za-z]{3})_(\d{4})(?!\d)")
_IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_GDP_TABLE = "gdp_melted.csv"
_LOG_RANGE = 2  # powers of ten at which the log accuracy reaches 0


class NighttimeLightsConfig(TaskConfig):
    root_path: PathText = Field("", description="folder of images and gdp_melted.csv (needed)")
    max_examples: int = Field(-1, ge=-1, description="cap on each split; -1 for all")
    test_size: float = Field(0.2, gt=0, lt=1, description="share of country-years held out")
    seed: int = Field(42, description="split and shuffle")
    gdp_path: PathText | None = Field(None, description="another GDP table")
    accuracy_scale: Literal["relative", "log"] = Field("relative", description="or log, denser")
    encoding: str | None = Field(None, description="of text files, such as iso8859-2")


class _Picture(NamedTuple):
    path: Path
    country: str
    year: int
    gdp: float


class NighttimeLights(Task[NighttimeLightsConfig]):
    """Estimate a country's GDP from its lights at night."""

    config_class = NighttimeLightsConfig
    weights = {"accuracy": 1.0, "format": 0.2}
    success_metric = "accuracy"
    format_metric = "format"
    answer_grid = [f"{lead}e{power}" for power in range(8, 14) for lead in (1, 2, 5)]
    instructions = (
        "Estimate a country's GDP in US$ from a satellite image of its lights at night "
        "(pixels run from 0 to 255). Reply as <answer>number</answer>."
    )

    def load(self) -> tuple[list[Example], list[Example]]:
        config = self.config
        if not config.root_path:
            raise InputError(
                "NighttimeLights-v0 needs root_path: the folder of Kaggle's "
                "abhijeetdtu/country-nightlight-dataset."
            )
        root = Path(config.root_path).expanduser()
        # Copies of one image are rotations of it, so they stay on one side.
        groups = shuffled(grouped(self._pictures(root), lambda p: (p.country, p.year)), config.seed)
        cut = min(max(round(len(groups) * config.test_size), 1), len(groups) - 1)
        is_capped = 0 <= config.max_examples < sum(map(len, groups[:cut]))
        self.eval_size_argument = "max_examples" if is_capped else "test_size"
        return self._examples(groups[cut:], root), self._examples(groups[:cut], root)

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        amount, truth = read_amount(reply), float(example.answer)
        if amount is None:
            return "", {"accuracy": 0.0, "format": 0.0}
        if self.config.accuracy_scale == "log" and amount > 0:
            error = abs(math.log10(amount) - math.log10(truth)) / _LOG_RANGE
        else:
            error = abs(amount - truth) / truth
        return f"{amount:.15g}", {"accuracy": max(0.0, 1 - error), "format": 1.0}

    def classical_baseline(self) -> tuple[str, list[str]]:
        train, held_out = self.examples("train"), self.examples("eval")
        light, eval_light = (np.log1p([e.data.total_light for e in s]) for s in (train, held_out))
        design = np.stack([light, np.ones_like(light)], axis=1)
        slope, offset = np.linalg.lstsq(design, np.log([float(e.answer) for e in train]))[0]
        return "log-log fit", [f"{gdp:.0f}" for gdp in np.exp(slope * eval_light + offset)]

    def _pictures(self, root: Path) -> list[_Picture]:
        if not root.is_dir():
            raise InputError(f"{root}: no such folder (root_path).")
        files = sorted(path for path in root.rglob("*") if not path.name.startswith("."))
        below = [path for path in files if path.name.lower() == _GDP_TABLE]
        above = (folder / _GDP_TABLE for folder in root.resolve().parents)
        table = self.config.gdp_path or next(filter(os.path.isfile, [*below, *above]), None)
        if not table:
            raise InputError(f"{root}: no {_GDP_TABLE} in it or above it. Pass gdp_path.")
        gdp = read_gdp(Path(table), self.config.encoding)
        pictures, misnamed, unpriced = [], [], []
        for path in files:
            if path.suffix.lower() not in _IMAGE_SUFFIXES or not path.is_file():
                continue
            if not (name := _IMAGE_NAME.match(path.name)):
                misnamed.append(path.name)
            elif (key := (name[1].upper(), int(name[2]))) in gdp:
                pictures.append(_Picture(path, *key, gdp[key]))
            else:
                unpriced.append(path.name)
        if not pictures:
            years = sorted({year for _, year in gdp})
            raise InputError(
                f"{root}: no image named like CHN_2000.png has a GDP value in {table}, which "
                f"covers {years[0]} to {years[-1]}. "
                f"Images: {first_few(unpriced + misnamed, 3) or 'none'}."
            )
        for skipped, why in (
            (unpriced, "with no GDP value"),
            (misnamed, "not named like CHN_2000"),
        ):
            if skipped:
                warn(f"Skipped {len(skipped)} images {why}: {first_few(skipped, 3)}.")
        return pictures

    def _examples(self, groups: list[list[_Picture]], root: Path) -> list[Example]:
        pictures = shuffled((picture for group in groups for picture in group), self.config.seed)
        pictures = capped(pictures, self.config.max_examples)
        features = measure_all([picture.path for picture in pictures])
        return [
            Example(
                path.relative_to(root).as_posix(),
                f"Year: {year}\n{features[path].describe()}",
                repr(gdp).removesuffix(".0"),
                group=f"{country}_{year}",
                data=features[path],
            )
            for path, country, year, gdp in pictures
            if path in features
        ]
