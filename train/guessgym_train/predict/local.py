"""A run, an export or any other local model, ready to play."""

import zlib
from collections.abc import Callable, Sequence
from functools import cache

import torch

from guessgym.game import Game
from guessgym.types import Answer, Episode, Player
from guessgym_train.models.hardware import best_dtype, checked_device
from guessgym_train.models.loading import load_for_inference
from guessgym_train.models.policy import Policy, choose_engine, drafts_for
from guessgym_train.models.vision import codec_for, connect_vision
from guessgym_train.runs.card import Card


def load_policy(
    name: str,
    game: Game | None = None,
    device: str | None = None,
    constrain: bool | None = None,
    tool_prompt: str | None = None,
) -> Policy:
    """Load a model that prompts and decodes as its run did, unless it is told otherwise."""
    place = checked_device(device)
    card = Card.of(name) or Card(constrain=True)
    model, tokenizer = load_for_inference(
        name, best_dtype(place), base_fingerprint=card.base_fingerprint
    )
    if card.chat_template:
        tokenizer.chat_template = card.chat_template
    codec = codec_for(name, model.config, tokenizer, card.template_options)
    if tool_prompt == "short":
        codec.list_tools_briefly()
    connect_vision(codec, model.to(place).eval(), game)

    return Policy(
        choose_engine(model, drafts_for(game, codec)),
        codec,
        skips_long_prompts=game is not None and game.origin.foreign,
        constrain=card.constrain if constrain is None else constrain,
        reply_form=game.reply_form if game else card.reply_form,
    )


def local_player(load: Callable[[], Policy], max_tokens: int, temperature: float) -> Player:
    """Return a player that loads its model when first asked, so a finished one never does."""

    @cache
    def loaded() -> Player:
        return load().player(max_tokens, flag="--max-tokens", temperature=temperature)

    def player(episodes: Sequence[Episode], answer: Answer) -> None:
        play_turn = loaded()
        # It is seeded by its place, so that a resumed evaluation does not repeat earlier draws.
        place = f"{episodes[0].case}/{len(episodes[0].turns)}"
        torch.manual_seed(zlib.crc32(place.encode()))
        play_turn(episodes, answer)

    return player
