"""The baseline that a user would otherwise pick: a linear model on frozen features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from guessgym.errors import InputError
from guessgym.evaluation.classical import MAX_TRAIN_EXAMPLES
from guessgym.game import Game
from guessgym.task import Example
from guessgym.terminal import progress_bar
from guessgym.types import Case
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.loading import loading
from guessgym_train.models.vision import VisionCodec

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH = 64


def embedding_baseline(game: Game, cases: Sequence[Case]) -> dict[str, list[str]]:
    """What logistic regression on sentence embeddings answers on eval."""
    if not game.classes or game.shows_photos:
        raise InputError("The embedding baseline needs a task with texts and a set of labels.")
    train = [game.example("train", n) for n in range(min(game.size("train"), MAX_TRAIN_EXAMPLES))]
    held_out = [game.example("eval", case.position) for case in cases]
    vectors = _embedded([example.text for example in train + held_out])
    return {
        "MiniLM embeddings": linear_answers(vectors[: len(train)], train, vectors[len(train) :])
    }


def photo_baseline(
    game: Game, codec: ChatCodec, practice: Sequence[int], cases: Sequence[Case], quiet: bool
) -> dict[str, list[str]]:
    """A linear probe on the policy's own frozen image features, all of which this computes."""
    if not (isinstance(codec, VisionCodec) and game.shows_photos):
        return {}
    features = codec.encode_all(
        game, [*(Case("train", p) for p in practice), *cases], quiet
    ).numpy()
    train = [game.example("train", position) for position in practice]
    return {"linear probe": linear_answers(features[: len(train)], train, features[len(train) :])}


def linear_answers(features: Any, train: Sequence[Example], unseen: Any) -> list[str]:
    labels = [example.answer for example in train]
    if len(set(labels)) < 2 or not len(unseen):
        return labels[:1] * len(unseen)
    centre = features.mean(axis=0)
    scale = np.linalg.norm(features - centre, axis=1).mean() or 1
    model = LogisticRegression(C=30, max_iter=300).fit((features - centre) / scale, labels)
    return [str(answer) for answer in model.predict((unseen - centre) / scale)]


@torch.inference_mode()
def _embedded(texts: list[str]) -> Any:
    with loading(MODEL):
        tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    order = sorted(range(len(texts)), key=lambda n: len(texts[n]))  # so that little is padding
    vectors = np.empty((len(texts), model.config.hidden_size), dtype=np.float32)
    with progress_bar() as progress:
        for start in progress.track(range(0, len(texts), _BATCH), description="Embedding"):
            rows = order[start : start + _BATCH]
            batch = [texts[row] for row in rows]
            inputs = tokenizer(
                batch, padding=True, truncation=True, max_length=256, return_tensors="pt"
            )
            hidden = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
            vectors[rows] = torch.nn.functional.normalize(hidden.sum(dim=1)).numpy()
    return vectors
