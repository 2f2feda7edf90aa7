"""Choose the label of a photo, from its pixels."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image, ImageFilter
from pydantic import Field

from guessgym.data.copies import short_hash
from guessgym.data.images import data_url, image_part, read_square
from guessgym.data.labels import LabelSet, spelling_key
from guessgym.data.splits import capped, grouped, hold_out, in_hash_order
from guessgym.errors import InputError, first_few, unknown, warn
from guessgym.label_task import LevelledLabelTask, LevelRewards
from guessgym.task import (
    CommaList,
    Example,
    Messages,
    PathText,
    TaskConfig,
    named_by_content,
    separate_copies,
)
from guessgym_classify_images.sources import Photo, read_photos

_LEVELS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "sharp": lambda image: image,
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(6)),
    "tiny": lambda image: image.resize((24, 24)).resize(image.size),
}
_MULTIPLIERS = {"sharp": 1.0, "blurred": 1.5, "tiny": 2.0}


class ClassifyImagesConfig(TaskConfig):
    """The arguments of `ClassifyImages`."""

    images_dir: PathText = Field("", description="a folder for each label (needed)")
    labels_path: PathText | None = Field(None, description="a table of image_path and label")
    encoding: str | None = Field(None, description="of that table, such as cp1250")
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
        """Read the photos, and hold some out unless there is an eval folder."""
        config = self.config
        if not config.images_dir:
            raise InputError("ClassifyImages-v0 needs images_dir: a folder for each label.")
        levels = config.levels.lower().replace(",", " ").split()
        if not levels:
            raise unknown("level", "", _LEVELS)
        self._levels = list(dict.fromkeys(levels))
        self.multipliers = {**_MULTIPLIERS, **(config.level_rewards or {})}
        for level in [*self._levels, *self.multipliers]:
            if level not in _LEVELS:
                raise unknown("level", level, _LEVELS)

        folder = Path(config.images_dir).expanduser().resolve()
        eval_folder = None
        if config.eval_images_dir:
            eval_folder = Path(config.eval_images_dir).expanduser().resolve()
        table = Path(config.labels_path).expanduser() if config.labels_path else None
        train, held_out = read_photos(folder, eval_folder, table, config.encoding)
        entries = ((photo.label, (), str(photo.path)) for photo in train + held_out)
        self.use_labels(LabelSet(entries, spelling_key))
        self.instructions = (
            f"{config.instructions or 'Choose the label that fits the photo.'}\n"
            f"Labels: {', '.join(self.candidates)}.\nReply as {self.reply('label')}."
        )
        if not held_out:
            self.eval_size_argument = "test_size"
            train, held_out = self._split(train)
        train = in_hash_order(train, config.seed, lambda photo: photo.content)
        by_label = grouped(train, self._label)
        train = [photo for photos in by_label for photo in capped(photos, config.max_per_label)]
        eval_examples = named_by_content(self._examples(held_out), lambda example: example.group)
        train_examples, self.set_aside = separate_copies(self._examples(train), eval_examples)
        return train_examples, eval_examples

    def messages(self, example: Example) -> Messages:
        """Return a prompt of the instructions and the photo at its level."""
        # The photo comes last, so that all prompts share the instructions.
        photo = image_part(_url(example.text, example.group, example.level))
        parts = [{"type": "text", "text": self.instructions}, photo]
        return [*self._system_turn, {"role": "user", "content": parts}]

    def shown(self, example: Example) -> object:
        """Return the prompt with a hash in place of the photo."""
        return [*self._system_turn, self.instructions, example.group]

    def _label(self, photo: Photo) -> str:
        return self.labels[photo.label]

    def _split(self, photos: list[Photo]) -> tuple[list[Photo], list[Photo]]:
        """Hold out `test_size` of the photos, and warn of labels that cannot spare one."""
        distinct = {photo.content: photo for photo in photos}
        counts = Counter(map(self._label, distinct.values()))
        lone = [label for label, count in counts.items() if count == 1]
        if lone:
            warn(f"{len(lone)} labels have one photo, which stays in train: {first_few(lone)}.")
        size = max(round(len(photos) * self.config.test_size), 1)
        return hold_out(photos, size, self.config.seed, _fingerprints, self._label)

    def _examples(self, photos: list[Photo]) -> list[Example]:
        """Return an example for each photo and level."""
        # Named by place after shuffling: a player sees the id, and a file's name holds its label.
        photos = in_hash_order(photos, self.config.seed, lambda photo: photo.content)
        return [
            Example(
                f"photo-{place}/{level}",
                str(photo.path),
                self._label(photo),
                level,
                group=photo.content,
                where=str(photo.path),
                position=photo.position,
                fingerprints=_fingerprints(photo),
            )
            for place, photo in enumerate(photos, 1)
            for level in self._levels
        ]


def _fingerprints(photo: Photo) -> tuple[str, ...]:
    return (short_hash(photo.content),)


@lru_cache(maxsize=2048)
def _url(path: str, content: str, level: str) -> str:
    """Return the photo as a data URL. `content` keeps a replaced file out of the cache."""
    return data_url(_LEVELS[level](read_square(Path(path))))
