"""A local language model as a player: chats in, replies out."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from guessgym.data.splits import grouped
from guessgym.episode import openings, random_replies
from guessgym.errors import InputError, warn
from guessgym.game import Game
from guessgym.types import LATER, Answer, Case, Episode, Player, Reply
from guessgym_train.engine.base import Engine, ReplySet, Sampling, Tokens
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.engine.safety import tree_obstacle
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.engine.tree.speculation import RecentReplies
from guessgym_train.models.codec import ChatCodec

Sampler = Callable[[list[Tokens], Sampling, Sequence[ReplySet]], list[Tokens]]
_SAMPLED_PROMPTS, _LISTS_KEPT = 20, 1024


def likely_replies(game: Game, codec: ChatCodec) -> list[Tokens]:
    """The game's closed set of replies, or else a sample of its well-formed ones."""
    replies = [*game.choices.answers, *game.choices.moves]
    if not game.choices.answers:
        rng, split = random.Random(0), "train" if game.size("train") else "eval"
        cases = [Case(split, n) for n in range(min(game.size(split), _SAMPLED_PROMPTS))]
        begun = openings(game, cases)
        replies = sorted({reply for e in begun for reply in random_replies(game, e, rng)})
    return list(map(codec.reply, replies))


def drafts_for(game: Game | None, codec: ChatCodec) -> list[Tokens] | None:
    if game and game.judge:  # a job's replies share a form that nobody has listed
        return None
    return likely_replies(game, codec) if game and game.has_examples else []


def context_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_fits(
    name: str, prompt: Tokens, reply_tokens: int, context: int | None, flag: str
) -> None:
    if context and len(prompt) + reply_tokens > context:
        raise InputError(
            f"{name}: the prompt is too long for the model. Its {len(prompt)} tokens and "
            f"{flag} {reply_tokens} exceed the context of {context}."
        )


def choose_engine(
    model: Any,
    drafts: Iterable[Tokens] | None = (),
    token_budget: int = 2048,
    frozen_cache_mb: float = 0,
    obstacle: str | None = None,
) -> Engine:
    """The prefix tree, or else it says why not. With None for `drafts`, it learns its own."""
    if reason := obstacle or tree_obstacle(model, context_of(model.config) or 0, model.training):
        warn(f"Not sharing prefixes, since {reason}. Falling back to the slower standard path.")
        return PlainEngine(model, token_budget)
    return TreeEngine(
        model,
        token_budget,
        RecentReplies() if drafts is None else ReplySet(drafts),
        frozen_cache_mb,
    )


class Policy:
    def __init__(self, engine: Engine, codec: ChatCodec, skips_long_prompts: bool = False) -> None:
        self.engine, self.model, self.codec = engine, engine.model, codec
        self._skips_long_prompts = skips_long_prompts
        self.stop_tokens = sorted(codec.stop_tokens(self.model.generation_config.eos_token_id))
        self.context = context_of(self.model.config)
        self._legal = lru_cache(_LISTS_KEPT)(self._encode_legal)

    def player(
        self,
        max_tokens: int,
        sampler: Sampler | None = None,
        allowed: ReplySet | None = None,
        opening: str = "",
        flag: str = "--max_completion_length",
        random_moves: float = 0.0,
        **randomness: Any,
    ) -> Player:
        """Its replies begin with `opening`, and carry their prompt's and their own token ids."""
        sampling = Sampling(max_tokens, self.stop_tokens, **randomness)
        begun = self.codec.opening(opening) if opening else ()

        def play_turn(episodes: Sequence[Episode], answer: Answer) -> None:
            begins = not any(episode.turns for episode in episodes)
            if begins and not sampler:
                self.engine.reset()
            asked = {}
            for episode in episodes:
                prompt = self.codec.prompt(episode.messages, episode.tools) + begun
                if not episode.turns and not self._skips_long_prompts:
                    name = episode.example.where or episode.example.id
                    check_fits(name, prompt, max_tokens, self.context, flag)
                if self.context and len(prompt) + max_tokens > self.context:
                    episode.unscored = not episode.turns
                    answer(episode, None)
                else:
                    asked[episode] = prompt
            # Long histories go on a few at a time, since all together would be computed anew.
            order = sorted(asked, key=lambda episode: -len(episode.turns))
            count = len(order) if begins else self.engine.kept_together([asked[e] for e in order])
            for episode in order[count:]:
                answer(episode, LATER)
            for part in grouped(order[:count], lambda episode: bool(episode.legal)):
                prompts, among, how = (
                    [asked[e] for e in part],
                    [allowed] * len(part) if allowed else [],
                    sampling,
                )
                if part[0].legal:
                    among = [self._legal(episode.legal)[0] for episode in part]
                    longest = max(len(move) for e in part for move in self._legal(e.legal)[1])
                    how = replace(sampling, max_new_tokens=longest)
                said = (sampler or self.engine.sample)(prompts, how, among)
                for episode, prompt, reply in zip(part, prompts, said, strict=True):
                    if episode.legal:
                        answer(episode, self._move(episode, prompt, reply, random_moves))
                    else:
                        answer(episode, self._reply(episode, prompt, begun, reply))

        return play_turn

    def _reply(self, episode: Episode, prompt: Tokens, begun: Tokens, reply: Tokens) -> Reply:
        cut_off, place = reply[-1] not in self.stop_tokens, len(episode.messages)
        text = self.codec.text([t for t in begun + reply if t not in self.stop_tokens])
        message = self.codec.calling(reply, place, cut_off) if episode.tools else None
        return Reply(text, cut_off, False, (prompt, reply), message)

    def _move(self, episode: Episode, prompt: Tokens, reply: Tokens, random_moves: float) -> Reply:
        moves = self._legal(episode.legal)[1]
        if random_moves and torch.rand(()) < random_moves:
            reply = list(moves)[torch.randint(len(moves), ())]
        return Reply(moves[reply], sampled=(prompt, reply))

    def _encode_legal(self, legal: tuple[str, ...]) -> tuple[ReplySet, dict[Tokens, str]]:
        moves = {self.codec.reply(move): move for move in legal}
        return ReplySet(moves), moves
