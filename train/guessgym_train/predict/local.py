"""A run, an export or any other local model, ready to play."""

import zlib
from collections.abc import Sequence
from functools import cache

import torch

from guessgym.game import Game
from guessgym.types import Answer, Episode, Player
from guessgym_train.models.hardware import best_dtype, checked_device
from guessgym_train.models.loading import load_for_inference
from guessgym_train.models.policy import Policy, choose_engine, drafts_for
from guessgym_train.models.vision import codec_for, connect_vision
from guessgym_train.runs.card import Card


def load_policy(name: str, game: Game | None = None, device: str | None = None) -> Policy:
    place, card = checked_device(device), Card.of(name)
    model, tokenizer = load_for_inference(
        name, best_dtype(place), base_fingerprint=card.base_fingerprint if card else None
    )
    if card and card.chat_template:
        tokenizer.chat_template = card.chat_template
    codec = codec_for(name, model.config, tokenizer, card.template_options if card else None)
    connect_vision(codec, model.to(place).eval(), game)
    drafts = drafts_for(game, codec)
    return Policy(choose_engine(model, drafts), codec, bool(game and game.origin.foreign))


def local_player(
    name: str, game: Game, max_tokens: int, temperature: float, device: str | None = None
) -> Player:
    """The model is loaded when it is first asked, so a finished evaluation never loads it."""

    @cache
    def loaded() -> Player:
        policy = load_policy(name, game, device)
        return policy.player(max_tokens, flag="--max-tokens", temperature=temperature)

    def player(episodes: Sequence[Episode], answer: Answer) -> None:
        play_turn = loaded()
        # Seeded by place, so that a resumed evaluation does not repeat earlier draws.
        torch.manual_seed(zlib.crc32(f"{episodes[0].case}/{len(episodes[0].turns)}".encode()))
        play_turn(episodes, answer)

    return player
