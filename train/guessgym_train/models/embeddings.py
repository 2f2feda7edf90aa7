"""The baseline that a user would otherwise pick: a linear model on frozen features."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from guessgym.errors import InputError
from guessgym.evaluation.classical import MAX_TRAIN_EXAMPLES, allowing_rare_labels
from guessgym.game import Game
from guessgym.task import Example
from guessgym.terminal import progress_bar
from guessgym.types import Case
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.hub import source_of
from guessgym_train.models.loading import loading
from guessgym_train.models.vision import VisionCodec

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH_SIZE = 64
_MAX_TOKENS = 256

Features = NDArray[np.float32]  # a row for each example


def embedding_baseline(game: Game, cases: Sequence[Case]) -> dict[str, list[str]]:
    """Return the answers on eval of a logistic regression on sentence embeddings, by its name."""
    if not game.classes or game.shows_photos:
        raise InputError("The embedding baseline needs a task with texts and a set of labels.")
    train = [
        game.example("train", case.position) for case in game.sample("train", MAX_TRAIN_EXAMPLES)
    ]
    held_out = [game.example("eval", case.position) for case in cases]
    features = _embedded([example.text for example in train + held_out])
    answers = linear_answers(features[: len(train)], train, features[len(train) :])
    return {"MiniLM embeddings": answers}


def photo_baseline(
    game: Game, codec: ChatCodec, practice: Sequence[int], cases: Sequence[Case], quiet: bool
) -> dict[str, list[str]]:
    """Return the answers of a linear probe on the policy's own frozen image features, by its name.

    It learns from the rows of train at `practice`. A game without photos has no such baseline.
    """
    if not (isinstance(codec, VisionCodec) and game.shows_photos):
        return {}
    train_cases = [Case("train", position) for position in practice]
    train = [game.example("train", position) for position in practice]
    features = codec.encode_all(game, [*train_cases, *cases], quiet).numpy()
    answers = linear_answers(features[: len(train)], train, features[len(train) :])
    return {"linear probe": answers}


def linear_answers(features: Features, train: Sequence[Example], unseen: Features) -> list[str]:
    """Fit a logistic regression to the features of `train`, and return its labels for `unseen`."""
    labels = [example.answer for example in train]
    if len(set(labels)) < 2 or not len(unseen):
        return labels[:1] * len(unseen)
    # With features of unit length, one strength of regularisation suits any encoder.
    centre = features.mean(axis=0)
    scale = np.linalg.norm(features - centre, axis=1).mean() or 1
    with allowing_rare_labels():
        model = LogisticRegression(C=30, max_iter=300).fit((features - centre) / scale, labels)
    return [str(answer) for answer in model.predict((unseen - centre) / scale)]


@torch.inference_mode()
def _embedded(texts: list[str]) -> Features:
    """Return for each text the mean of its tokens' last hidden states, at unit length."""
    with loading(MODEL):
        tokenizer = AutoTokenizer.from_pretrained(source_of(MODEL))
        model = AutoModel.from_pretrained(source_of(MODEL))
    by_length = sorted(range(len(texts)), key=lambda row: len(texts[row]))  # for little padding
    features = np.empty((len(texts), model.config.hidden_size), dtype=np.float32)
    with progress_bar() as progress:
        for start in progress.track(range(0, len(texts), _BATCH_SIZE), description="Embedding"):
            rows = by_length[start : start + _BATCH_SIZE]
            batch = [texts[row] for row in rows]
            inputs = tokenizer(
                batch, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
            )
            hidden = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
            features[rows] = torch.nn.functional.normalize(hidden.sum(dim=1)).numpy()
    return features
