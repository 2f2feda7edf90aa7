"""Photos as tokens. Each goes through the frozen vision tower once, and is kept on disk.

A photo's tokens are ids beyond any vocabulary, made from its content, and the embedding layer
looks their features up. So trees, caches and losses treat a photo as they do text: a group shares
its photo's nodes, and two photos share none.
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load, save
from torch import Tensor
from transformers import AutoProcessor

from guessgym.data.images import image_of, image_urls
from guessgym.episode import openings
from guessgym.errors import InputError
from guessgym.files import cache_folder, write_atomically
from guessgym.game import Game
from guessgym.terminal import progress_bar
from guessgym.types import Case
from guessgym_train.engine.base import Tokens
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.loading import SEEING_MODEL, loading, sees

_FIRST_ID = 2**61
_PLACES = 2**12  # ids for each photo
_PHOTOS_IN_MEMORY = 2000


def codec_for(name: str, config: Any, tokenizer: Any, options: Any, **hub: Any) -> ChatCodec:
    if not sees(config):
        return ChatCodec(tokenizer, options)
    with loading(name):
        own = Path(name, "processor_config.json").exists() or not Path(name).is_dir()
        processor = AutoProcessor.from_pretrained(name if own else config.name_or_path, **hub)
    return VisionCodec(tokenizer, options, processor)


def connect_vision(codec: ChatCodec, model: Any, game: Game | None) -> None:
    if isinstance(codec, VisionCodec):
        codec.connect(model)
    elif game:
        require_sight(model.config, game)


def require_sight(config: Any, game: Game) -> None:
    if game.shows_photos and not sees(config):
        raise InputError(
            f"{game.name} shows photos, and {config.name_or_path} cannot take them here. "
            f"Use a SmolVLM model, such as {SEEING_MODEL}."
        )


class VisionCodec(ChatCodec):
    """Until it is connected to its model, it gives ids but computes no features."""

    def __init__(self, tokenizer: Any, options: Any, processor: Any) -> None:
        processor.image_processor.do_image_splitting = False  # it would make 17 images of one
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        self.processor, self._model = processor, None
        self._mark = tokenizer.convert_tokens_to_ids(str(processor.image_token))
        blank = processor(
            text=str(processor.image_token),
            images=[Image.new("RGB", (8, 8))],
            add_special_tokens=False,
        )
        self._frame = [int(token) for token in blank["input_ids"][0]]  # what stands for a photo
        self._features = lru_cache(_PHOTOS_IN_MEMORY)(self._read)
        super().__init__(tokenizer, options)

    def connect(self, model: Any) -> None:
        self._model = model
        tower = hashlib.sha256(f"{model.dtype}{self.processor.image_processor.to_dict()}".encode())
        for part in (model.get_encoder("image"), _connector(model)):
            for weight in part.parameters():
                tower.update(weight.detach().flatten()[:4096].float().cpu().numpy().tobytes())
        self._folder = cache_folder() / "photos" / tower.hexdigest()[:24]
        embedding = model.get_input_embeddings()
        embedding.forward = partial(self._embed, embedding.forward)
        self._prompt.cache_clear()

    def save(self, folder: str | Path) -> None:
        super().save(folder)
        self.processor.save_pretrained(folder)

    def use_template(self, template: str) -> None:
        self.tokenizer.chat_template = self.processor.chat_template = template

    def encode_all(self, game: Game, cases: Iterable[Case], quiet: bool = False) -> Tensor:
        """Computes what is not on disk yet, and returns each case's features."""
        found = []
        with progress_bar(disable=quiet) as progress:
            bar = progress.add_task("Encoding photos", total=len(cases := list(cases)))
            for case in cases:
                [url] = image_urls(openings(game, [case])[0].messages)
                found.append(self._features(self._stored(url)).float().mean(dim=0))
                progress.advance(bar)
                progress.log_now_and_then(bar)
        return torch.stack(found) if found else torch.empty(0)

    def _content(self, content: Any) -> Any:
        """The template puts the image token for an image, and `_with_photos` expands it."""
        parts = [("text", content)] if isinstance(content, str) else content
        return [
            {"type": "text", "text": self._escaped(v)} if k == "text" else {"type": "image"}
            for k, v in parts
        ]

    def _with_photos(self, tokens: Tokens, urls: list[str]) -> Tokens:
        photos, result = iter(urls), list[int]()
        for token in tokens:
            if token != self._mark:
                result.append(token)
                continue
            ids = iter(
                range(first := _FIRST_ID + self._stored(next(photos)) * _PLACES, first + _PLACES)
            )
            result += [next(ids) if t == self._mark else t for t in self._frame]
        return tuple(result)

    def _stored(self, url: str) -> int:
        """The photo's key, once its features are on disk."""
        key = int.from_bytes(hashlib.sha256(url.encode()).digest()[:6])
        if self._model is not None and not (file := self._file(key)).exists():
            inputs = self.processor.image_processor([[image_of(url)]], return_tensors="pt")
            given = {
                n: inputs[n].to(self._model.device)
                for n in ("pixel_values", "pixel_attention_mask")
            }
            with torch.no_grad():
                [features] = self._model.get_image_features(**given, return_dict=True).pooler_output
            write_atomically(file, save({"features": features.cpu().contiguous()}))
        return key

    def _file(self, key: int) -> Path:
        return self._folder / f"{key:012x}.safetensors"

    def _read(self, key: int) -> Tensor:
        return load(self._file(key).read_bytes())["features"]

    def _embed(self, embed_text: Any, ids: Tensor) -> Tensor:
        seen = ids >= _FIRST_ID
        embedded: Tensor = embed_text(ids.masked_fill(seen, 0))
        if not seen.any():
            return embedded
        places = (divmod(token - _FIRST_ID, _PLACES) for token in ids[seen].tolist())
        features = torch.stack([self._features(key)[place] for key, place in places])
        return embedded.masked_scatter(seen[..., None], features.to(embedded))


def _connector(model: Any) -> Any:
    return next(module for name, module in model.named_modules() if name.endswith("connector"))
