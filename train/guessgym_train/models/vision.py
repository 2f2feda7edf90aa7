"""Photos as tokens. Each goes through the frozen vision tower once, and is kept on disk.

A photo's tokens are ids beyond any vocabulary, made from its content, and the embedding layer
looks their features up. So trees, caches and losses treat a photo as they do text: a group shares
its photo's nodes, and two photos share none.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load, save
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from guessgym.data.images import image_of, image_urls
from guessgym.errors import InputError
from guessgym.files import cache_folder, write_atomically
from guessgym.game import Game
from guessgym.play import openings
from guessgym.terminal import progress_bar
from guessgym.types import Case
from guessgym_train.engine.base import Tokens
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.loading import SEEING_MODEL, load_processor, sees

_FIRST_PHOTO_ID = 2**61
_IDS_PER_PHOTO = 2**12
_PHOTOS_IN_MEMORY = 2000
_HASHED_WEIGHTS = 4096  # of each of the vision tower's tensors


def codec_for(
    name: str,
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    options: Mapping[str, object] | None,
    **hub_options: Any,
) -> ChatCodec:
    """Return the codec of the model or run `name`. `options` go to its chat template."""
    if not sees(config):
        return ChatCodec(tokenizer, options)
    if Path(name).is_dir() and not Path(name, "processor_config.json").exists():
        name = config.name_or_path  # a checkpoint uses its base model's processor
    return VisionCodec(tokenizer, options, load_processor(name, **hub_options))


def connect_vision(codec: ChatCodec, model: PreTrainedModel, game: Game | None) -> None:
    """Let a model that sees take the codec's photos, and refuse any other if there are photos."""
    if isinstance(codec, VisionCodec):
        codec.connect(model)
    elif game:
        require_sight(model.config, game)


def require_sight(config: PretrainedConfig, game: Game) -> None:
    """Refuse a model that cannot see for a game that shows photos."""
    if game.shows_photos and not sees(config):
        raise InputError(
            f"{game.name} shows photos, and {config.name_or_path} cannot take them here. "
            f"Use a SmolVLM model, such as {SEEING_MODEL}."
        )


class VisionCodec(ChatCodec):
    """A codec for chats with photos. Until it is connected, it gives ids but has no features."""

    sees = True

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: Mapping[str, object] | None,
        processor: ProcessorMixin,
    ) -> None:
        processor.image_processor.do_image_splitting = False  # it would make 17 images of one
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        super().__init__(tokenizer, options)
        self.processor = processor
        self._model: PreTrainedModel | None = None
        self._features = lru_cache(_PHOTOS_IN_MEMORY)(self._read_features)

        # The template writes one image token for a photo. The processor makes that a run of them,
        # one for each of the photo's features, with a few other tokens around it.
        image_text = str(processor.image_token)
        self._image_token = tokenizer.convert_tokens_to_ids(image_text)
        blank = Image.new("RGB", (8, 8))
        expanded = processor(text=image_text, images=[blank], add_special_tokens=False)
        self._expanded_photo = [int(token) for token in expanded["input_ids"][0]]

    def connect(self, model: PreTrainedModel) -> None:
        """Compute features with this model, and make its embedding layer look them up."""
        self._model = model
        self._folder = cache_folder() / "photos" / self._tower_digest(model)
        embedding = model.get_input_embeddings()
        embedding.forward = partial(self._embed, embedding.forward)
        self._cached_prompt.cache_clear()

    def save(self, folder: str | Path) -> None:
        """Save the processor too."""
        super().save(folder)
        self.processor.save_pretrained(folder)

    def use_template(self, template: str) -> None:
        """Replace the processor's template too."""
        super().use_template(template)
        self.processor.chat_template = template

    def encode_all(self, game: Game, cases: Iterable[Case], quiet: bool = False) -> Tensor:
        """Return the mean features of each case's photo, computing those that are not on disk."""
        cases = list(cases)
        means = []
        with progress_bar(disable=quiet) as progress:
            bar = progress.add_task("Encoding photos", total=len(cases))
            for case in cases:
                [episode] = openings(game, [case])
                [url] = image_urls(episode.messages)
                features = self._features(self._store(url))
                means.append(features.float().mean(dim=0))
                progress.advance(bar)
                progress.log_now_and_then(bar)
        return torch.stack(means) if means else torch.empty(0)

    def _with_photos(self, tokens: Tokens, urls: list[str]) -> Tokens:
        remaining_urls = iter(urls)
        result: list[int] = []
        for token in tokens:
            if token == self._image_token:
                result += self._tokens_of_photo(next(remaining_urls))
            else:
                result.append(token)
        return tuple(result)

    def _tokens_of_photo(self, url: str) -> list[int]:
        own_ids = count(_FIRST_PHOTO_ID + self._store(url) * _IDS_PER_PHOTO)
        return [
            next(own_ids) if token == self._image_token else token for token in self._expanded_photo
        ]

    def _tower_digest(self, model: PreTrainedModel) -> str:
        """Hash all that decides a photo's features, so that no other model reads the same files."""
        settings = f"{model.dtype}{self.processor.image_processor.to_dict()}"
        digest = hashlib.sha256(settings.encode())
        connector = next(part for name, part in model.named_modules() if name.endswith("connector"))
        for weight in [*model.get_encoder("image").parameters(), *connector.parameters()]:
            sample = weight.detach().flatten()[:_HASHED_WEIGHTS]
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:24]

    def _store(self, url: str) -> int:
        """Put the photo's features on disk if they are not there, and return the photo's key."""
        key = int.from_bytes(hashlib.sha256(url.encode()).digest()[:6])
        if self._model is None or self._file(key).exists():
            return key
        inputs = self.processor.image_processor([[image_of(url)]], return_tensors="pt")
        with torch.no_grad():
            output = self._model.get_image_features(
                pixel_values=inputs["pixel_values"].to(self._model.device),
                pixel_attention_mask=inputs["pixel_attention_mask"].to(self._model.device),
                return_dict=True,
            )
        [features] = output.pooler_output
        write_atomically(self._file(key), save({"features": features.cpu().contiguous()}))
        return key

    def _file(self, key: int) -> Path:
        return self._folder / f"{key:012x}.safetensors"

    def _read_features(self, key: int) -> Tensor:
        return load(self._file(key).read_bytes())["features"]

    def _embed(self, embed_text: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """Embed words as the model does, and a photo's ids as its features."""
        is_photo = ids >= _FIRST_PHOTO_ID
        embedded = embed_text(ids.masked_fill(is_photo, 0))
        if not is_photo.any():
            return embedded
        features = []
        for token in ids[is_photo].tolist():
            key, place = divmod(token - _FIRST_PHOTO_ID, _IDS_PER_PHOTO)
            features.append(self._features(key)[place])
        return embedded.masked_scatter(is_photo[..., None], torch.stack(features).to(embedded))
