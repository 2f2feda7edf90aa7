"""A local language model as a player: chats in, replies out."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from guessgym.episode import Answer, Episode, Player, Reply, openings
from guessgym.errors import InputError, warn
from guessgym.game import Case, Game
from guessgym_train.engine.base import Engine, ReplySet, Sampling, Tokens
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.engine.safety import tree_obstacle
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.models.codec import ChatCodec

Sampler = Callable[[list[Tokens], Sampling, Sequence[ReplySet]], list[Tokens]]
_SAMPLED_PROMPTS = 20


def likely_replies(game: Game, codec: ChatCodec) -> list[Tokens]:
    """The game's closed set of replies, or else a sample of its well-formed ones."""
    replies = [*game.answer_replies, *game.moves]
    if not game.answer_replies:
        rng, split = random.Random(0), "train" if game.size("train") else "eval"
        cases = [Case(split, n) for n in range(min(game.size(split), _SAMPLED_PROMPTS))]
        begun = openings(game, cases)
        replies = sorted({reply for e in begun for reply in game.random_replies(e.env, rng)})
    return list(map(codec.reply, replies))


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
    drafts: Iterable[Tokens] = (),
    token_budget: int = 2048,
    frozen_cache_mb: float = 0,
    obstacle: str | None = None,
) -> Engine:
    """The prefix tree, or else it says why not."""
    if reason := obstacle or tree_obstacle(model, context_of(model.config) or 0, model.training):
        warn(f"Not sharing prefixes, since {reason}. Falling back to the slower standard path.")
        return PlainEngine(model, token_budget)
    return TreeEngine(model, token_budget, ReplySet(drafts), frozen_cache_mb)


class Policy:
    def __init__(self, engine: Engine, codec: ChatCodec) -> None:
        self.engine, self.model, self.codec = engine, engine.model, codec
        self.stop_tokens = sorted(codec.stop_tokens(self.model.generation_config.eos_token_id))
        self.context = context_of(self.model.config)

    def player(
        self,
        max_tokens: int,
        sampler: Sampler | None = None,
        allowed: ReplySet | None = None,
        opening: str = "",
        flag: str = "--max_completion_length",
        **randomness: Any,
    ) -> Player:
        """Its replies begin with `opening`, and carry their prompt's and their own token ids."""
        sampling = Sampling(max_tokens, self.stop_tokens, **randomness)
        begun = self.codec.opening(opening) if opening else ()

        def play_turn(episodes: Sequence[Episode], answer: Answer) -> None:
            if not episodes[0].turns and not sampler:
                self.engine.reset()
            asked = {}
            for episode in episodes:
                prompt = self.codec.prompt(episode.messages, episode.tools) + begun
                if not episode.turns:
                    name = episode.example.where or episode.example.id
                    check_fits(name, prompt, max_tokens, self.context, flag)
                if self.context and len(prompt) + max_tokens > self.context:
                    answer(episode, None)
                else:
                    asked[episode] = prompt
            if prompts := list(asked.values()):
                among = [allowed] * len(prompts) if allowed else []
                said = (sampler or self.engine.sample)(prompts, sampling, among)
                for (episode, prompt), reply in zip(asked.items(), said, strict=True):
                    cut_off = reply[-1] not in self.stop_tokens
                    text = self.codec.text([t for t in begun + reply if t not in self.stop_tokens])
                    place = len(episode.messages)
                    message = self.codec.calling(reply, place, cut_off) if episode.tools else None
                    answer(episode, Reply(text, cut_off, False, (prompt, reply), message))

        return play_turn
