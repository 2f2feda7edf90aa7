"""Choose the label of a photo, from its pixels."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image, ImageFilter
from pydantic import Field

from guessgym.data.images import data_url, image_part, read_square
from guessgym.data.labels import LabelSet, spelling_key
from guessgym.data.splits import capped, grouped, shuffled, stratified_split
from guessgym.errors import InputError, first_few, unknown, warn
from guessgym.label_task import LevelledLabelTask, LevelRewards, SplitConfig
from guessgym.task import CommaList, Example, Messages, PathText
from guessgym_classify_images.sources import Photo, read_photos

_LEVELS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "sharp": lambda image: image,
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(6)),
    "tiny": lambda image: image.resize((24, 24)).resize(image.size),
}
_MULTIPLIERS = {"sharp": 1.0, "blurred": 1.5, "tiny": 2.0}


class ClassifyImagesConfig(SplitConfig):
    images_dir: PathText = Field("", description="a folder for each label (needed)")
    labels_path: PathText | None = Field(None, description="a table of image_path and label")
    eval_images_dir: PathText | None = Field(None, description="separate eval photos")
    test_size: float = Field(0.2, gt=0, lt=1, description="share held out without those")
    seed: int = Field(42, description="split and shuffle")
    max_per_label: int = Field(-1, ge=-1, description="cap on train; -1 for all")
    levels: CommaList = Field("sharp", description="any of sharp,blurred,tiny")
    level_rewards: LevelRewards = Field(None, description="level to multiplier: 1.0, 1.5 and 2.0")
    instructions: str | None = Field(None, description="opening sentence of the prompt")


class ClassifyImages(LevelledLabelTask[ClassifyImagesConfig]):
    """Choose the label of a photo, from a folder for each label."""

    config_class = ClassifyImagesConfig
    shows_photos = True
    training_settings: ClassVar[Mapping[str, Any]] = {
        "model_name_or_path": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "format_warmup_steps": 10,
        "max_steps": 80,
        "prompts_per_step": 15,
        "num_generations": 8,
        "learning_rate": 3e-3,
        "eval_steps": 0,
        "prefix_cache_mb": 2000,
    }

    def load(self) -> tuple[list[Example], list[Example]]:
        config = self.config
        if not config.images_dir:
            raise InputError("ClassifyImages-v0 needs images_dir: a folder for each label.")
        self._levels = list(dict.fromkeys(config.levels.lower().replace(",", " ").split() or [""]))
        self.multipliers = {**_MULTIPLIERS, **(config.level_rewards or {})}
        for level in {*self._levels, *self.multipliers} - set(_LEVELS):
            raise unknown("level", level, _LEVELS)
        given = filter(None, (config.images_dir, config.eval_images_dir))
        folders = [Path(folder).expanduser().resolve() for folder in given]
        table = Path(config.labels_path).expanduser() if config.labels_path else None
        train, held_out = read_photos(folders, table)
        entries = ((photo.label, (), str(photo.path)) for photo in train + held_out)
        self.use_labels(LabelSet(entries, spelling_key))
        self.instructions = (
            f"{config.instructions or 'Choose the label that fits the photo.'}\n"
            f"Labels: {', '.join(self.candidates)}.\nReply as {self.reply('label')}."
        )
        if not held_out:
            self.eval_size_argument = "test_size"
            train, held_out = self._split(train)
        by_label = grouped(shuffled(train, config.seed), self._label)
        train = [photo for photos in by_label for photo in capped(photos, config.max_per_label)]
        return self._examples(train, "photo"), self._examples(held_out, "eval-photo")

    def messages(self, example: Example) -> Messages:
        # The photo comes last, so that all prompts share the instructions.
        photo = image_part(_url(example.text, example.group, example.level))
        parts = [{"type": "text", "text": self.instructions}, photo]
        return [*self._system_turn, {"role": "user", "content": parts}]

    def shown(self, example: Example) -> Any:
        return [*self._system_turn, self.instructions, example.group]

    def _label(self, photo: Photo) -> str:
        return self.labels[photo.label]

    def _split(self, photos: list[Photo]) -> tuple[list[Photo], list[Photo]]:
        copies = grouped(photos, lambda photo: photo.content)  # stay on one side
        counts = Counter(self._label(same[0]) for same in copies)
        if lone := [label for label, count in counts.items() if count == 1]:
            warn(f"{len(lone)} labels have one photo, which stays in train: {first_few(lone)}.")
        size = max(round(len(copies) * self.config.test_size), 1)
        content = (lambda same: same[0].content) if self.config.stable_split else None
        sides = stratified_split(
            copies, lambda same: self._label(same[0]), size, self.config.seed, content
        )
        train, held_out = ([photo for same in side for photo in same] for side in sides)
        return train, held_out

    def _examples(self, photos: list[Photo], prefix: str) -> list[Example]:
        # Named by place after shuffling: a player sees the id, and a file's name holds its label.
        return [
            Example(
                f"{prefix}-{n}/{level}",
                str(p.path),
                self._label(p),
                level,
                p.content,
                where=str(p.path),
            )
            for n, p in enumerate(shuffled(photos, self.config.seed), 1)
            for level in self._levels
        ]


@lru_cache(maxsize=2048)
def _url(path: str, content: str, level: str) -> str:
    return data_url(_LEVELS[level](read_square(Path(path))))
