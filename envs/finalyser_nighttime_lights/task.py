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
from guessgym.data.copies import short_hash
from guessgym.data.splits import capped, grouped, hold_out, in_hash_order
from guessgym.errors import InputError, first_few, warn
from guessgym.task import Example, PathText, Task, TaskConfig

_IMAGE_NAME = re.compile(r"([A-Za-z]{3})_(\d{4})(?!\d)")
_IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_GDP_TABLE = "gdp_melted.csv"
_LOG_RANGE = 2  # powers of ten at which the log accuracy reaches 0


class NighttimeLightsConfig(TaskConfig):
    """The arguments of `NighttimeLights`."""

    root_path: PathText = Field("", description="folder of images and gdp_melted.csv (needed)")
    max_examples: int = Field(-1, ge=-1, description="cap on each split; -1 for all")
    test_size: float = Field(0.2, gt=0, lt=1, description="share of country-years held out")
    seed: int = Field(42, description="split and shuffle")
    gdp_path: PathText | None = Field(None, description="another GDP table")
    accuracy_scale: Literal["relative", "log"] = Field("relative", description="or log, denser")
    encoding: str | None = Field(None, description="of text files, such as iso8859-2")


class _Picture(NamedTuple):
    """An image file, with the GDP of its country in its year."""

    path: Path
    country: str
    year: int
    gdp: float
    position: int

    @property
    def fingerprints(self) -> tuple[str, ...]:
        """Images of one country and year are rotations of each other, so they are copies."""
        return (short_hash(f"night lights of {self.country} in {self.year}"),)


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
        """Find the images that have a GDP value, and split them by country and year."""
        config = self.config
        if not config.root_path:
            raise InputError(
                "NighttimeLights-v0 needs root_path: the folder of Kaggle's "
                "abhijeetdtu/country-nightlight-dataset."
            )
        root = Path(config.root_path).expanduser()
        country_years = grouped(self._pictures(root), lambda picture: picture.fingerprints)
        size = max(round(len(country_years) * config.test_size), 1)
        train, held_out = hold_out(
            country_years, size, config.seed, lambda copies: copies[0].fingerprints
        )
        is_capped = 0 <= config.max_examples < sum(map(len, held_out))
        self.eval_size_argument = "max_examples" if is_capped else "test_size"
        return self._examples(train, root), self._examples(held_out, root)

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Score the reply's amount by its distance from the true GDP."""
        amount = read_amount(reply)
        truth = float(example.answer)
        if amount is None:
            return "", {"accuracy": 0.0, "format": 0.0}
        if self.config.accuracy_scale == "log" and amount > 0:
            error = abs(math.log10(amount) - math.log10(truth)) / _LOG_RANGE
        else:
            error = abs(amount - truth) / truth
        return f"{amount:.15g}", {"accuracy": max(0.0, 1 - error), "format": 1.0}

    def classical_baseline(self) -> tuple[str, list[str]]:
        """Fit log GDP to log total light on train, and return the line's answers on eval."""
        train = self.examples("train")
        light = np.log1p([example.data.total_light for example in train])
        log_gdp = np.log([float(example.answer) for example in train])
        design = np.stack([light, np.ones_like(light)], axis=1)
        slope, offset = np.linalg.lstsq(design, log_gdp)[0]
        eval_light = np.log1p([example.data.total_light for example in self.examples("eval")])
        return "log-log fit", [f"{gdp:.0f}" for gdp in np.exp(slope * eval_light + offset)]

    def _pictures(self, root: Path) -> list[_Picture]:
        """Return the images below `root` that have a GDP value, and warn of the others."""
        if not root.is_dir():
            raise InputError(f"{root}: no such folder (root_path).")
        files = sorted(path for path in root.rglob("*") if not path.name.startswith("."))
        table = self._gdp_table(root, files)
        gdp = read_gdp(table, self.config.encoding)
        pictures = []
        misnamed = []
        unpriced = []
        for position, path in enumerate(files, 1):
            if path.suffix.lower() not in _IMAGE_SUFFIXES or not path.is_file():
                continue
            name = _IMAGE_NAME.match(path.name)
            if not name:
                misnamed.append(path.name)
                continue
            country = name[1].upper()
            year = int(name[2])
            if (country, year) in gdp:
                pictures.append(_Picture(path, country, year, gdp[country, year], position))
            else:
                unpriced.append(path.name)
        if not pictures:
            years = sorted({year for _, year in gdp})
            raise InputError(
                f"{root}: no image named like CHN_2000.png has a GDP value in {table}, which "
                f"covers {years[0]} to {years[-1]}. "
                f"Images: {first_few(unpriced + misnamed, 3) or 'none'}."
            )
        if unpriced:
            warn(f"Skipped {len(unpriced)} images with no GDP value: {first_few(unpriced, 3)}.")
        if misnamed:
            warn(
                f"Skipped {len(misnamed)} images not named like CHN_2000: {first_few(misnamed, 3)}."
            )
        return pictures

    def _gdp_table(self, root: Path, files: list[Path]) -> Path:
        """Return `gdp_path`, or else Kaggle's table from among the files or the nearest above."""
        if self.config.gdp_path:
            return Path(self.config.gdp_path)
        below = [path for path in files if path.name.lower() == _GDP_TABLE]
        above = [folder / _GDP_TABLE for folder in root.resolve().parents]
        for table in below + above:
            if os.path.isfile(table):
                return table
        raise InputError(f"{root}: no {_GDP_TABLE} in it or above it. Pass gdp_path.")

    def _examples(self, country_years: list[list[_Picture]], root: Path) -> list[Example]:
        """Shuffle and cap one side's pictures, and make an example of each that can be read."""
        pictures = [picture for copies in country_years for picture in copies]
        pictures = in_hash_order(pictures, self.config.seed, lambda picture: picture.path.name)
        pictures = capped(pictures, self.config.max_examples)
        features = measure_all([picture.path for picture in pictures])
        return [
            Example(
                picture.path.relative_to(root).as_posix(),
                f"Year: {picture.year}\n{features[picture.path].describe()}",
                repr(picture.gdp).removesuffix(".0"),
                group=f"{picture.country}_{picture.year}",
                data=features[picture.path],
                position=picture.position,
                fingerprints=picture.fingerprints,
            )
            for picture in pictures
            if picture.path in features
        ]
