"""A local language model as a player: chats in, replies out."""

import copy
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from transformers import PretrainedConfig, PreTrainedModel

from guessgym.errors import InputError, warn
from guessgym.game import Game, ReplyForm
from guessgym.play import openings, random_replies
from guessgym.types import LATER, Answer, Case, Episode, Player, Reply
from guessgym_train.engine.base import Engine, ReplySet, Sampling, Tokens
from guessgym_train.engine.constraints import Constraint
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.engine.safety import tree_obstacle
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.engine.tree.speculation import RecentReplies
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.constraints import ReplyConstraints

# It samples as `Engine.sample` does.
Sampler = Callable[[list[Tokens], Sampling, Sequence[Constraint | None]], list[Tokens]]

_SAMPLED_PROMPTS = 20
_CACHED_LISTS_OF_MOVES = 1024


def likely_replies(game: Game, codec: ChatCodec) -> list[Tokens]:
    """Return the game's closed set of replies, or else a sample of its well-formed ones."""
    if game.choices.answers:
        return [codec.reply(reply) for reply in [*game.choices.answers, *game.choices.moves]]
    split = "train" if game.size("train") else "eval"
    count = min(game.size(split), _SAMPLED_PROMPTS)
    rng = random.Random(0)
    replies: set[str] = set()
    for episode in openings(game, [Case(split, position) for position in range(count)]):
        replies.update(random_replies(game, episode, rng))
    return [codec.reply(reply) for reply in sorted(replies)]


def drafts_for(game: Game | None, codec: ChatCodec) -> list[Tokens] | None:
    """Return the replies for speculative decoding to try, or None if it is to learn its own."""
    if game and game.judge:  # a job's replies share a form that nobody has listed
        return None
    if game and game.has_examples:
        return likely_replies(game, codec)
    return []


def context_of(config: PretrainedConfig) -> int | None:
    """Return how many tokens the model can take, if it has a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_fits(
    name: str, prompt: Tokens, reply_tokens: int, context: int | None, flag: str
) -> None:
    """Refuse a prompt that leaves no room for the reply, whose length is set by `flag`."""
    if context and len(prompt) + reply_tokens > context:
        raise InputError(
            f"{name}: the prompt is too long for the model. Its {len(prompt)} tokens and "
            f"{flag} {reply_tokens} exceed the context of {context}."
        )


def choose_engine(
    model: PreTrainedModel,
    drafts: Iterable[Tokens] | None = (),
    token_budget: int = 2048,
    frozen_cache_mb: float = 0,
    obstacle: str | None = None,
) -> Engine:
    """Return the prefix tree's engine if it is safe for the model, and else warn why it is not.

    `drafts` are as `drafts_for` gives them. `obstacle` is the caller's reason against the tree.
    """
    reason = obstacle or tree_obstacle(model, context_of(model.config) or 0, model.training)
    if reason:
        warn(f"Not sharing prefixes, since {reason}. Falling back to the slower standard path.")
        return PlainEngine(model, token_budget)
    drafter = RecentReplies() if drafts is None else ReplySet(drafts)
    return TreeEngine(model, token_budget, drafter, frozen_cache_mb)


class LegalMoves(NamedTuple):
    """The replies that an env lists as legal, as tokens."""

    allowed: ReplySet
    texts: dict[Tokens, str]


class Policy:
    """A model, with the engine that runs it and the codec that speaks for it."""

    def __init__(
        self,
        engine: Engine,
        codec: ChatCodec,
        skips_long_prompts: bool = False,
        constrain: bool = False,
        reply_form: ReplyForm | None = None,
    ) -> None:
        """With `constrain`, its tool calls fit their schemas, and its answers `reply_form`."""
        self.engine = engine
        self.model = engine.model
        self.codec = codec
        self.skips_long_prompts = skips_long_prompts  # else too long a first prompt is an error
        self.stop_tokens = sorted(codec.stop_tokens(self.model.generation_config.eos_token_id))
        self.context = context_of(self.model.config)
        self.legal_moves = lru_cache(_CACHED_LISTS_OF_MOVES)(self._encode_moves)
        self.constraints: ReplyConstraints | None = None
        if constrain:
            self.constraints = ReplyConstraints(codec, self.stop_tokens, reply_form)

    def with_engine(self, engine: Engine) -> Self:
        """Return the same policy on another engine."""
        policy = copy.copy(self)
        policy.engine = engine
        return policy

    def unconstrained(self) -> Self:
        """Return the same policy, decoding freely as a server may."""
        policy = copy.copy(self)
        policy.constraints = None
        return policy

    def player(
        self,
        max_tokens: int,
        sampler: Sampler | None = None,
        allowed: ReplySet | None = None,
        flag: str = "--max_completion_length",
        random_moves: float = 0.0,
        **randomness: Any,
    ) -> Player:
        """Return a player whose replies carry their prompt's and their own token ids.

        Args:
            max_tokens: The longest reply.
            sampler: What samples in place of the engine, such as a trainer.
            allowed: The only replies that may be given, where the env lists no legal ones.
            flag: How an error names `max_tokens`.
            random_moves: The chance that a legal move is replaced by a random one.
            randomness: Further fields of `Sampling`, such as the temperature.
        """
        return _LocalPlayer(
            policy=self,
            sampling=Sampling(max_tokens, self.stop_tokens, **randomness),
            sampler=sampler,
            allowed=allowed,
            flag=flag,
            random_moves=random_moves,
        )

    def _encode_moves(self, legal: tuple[str, ...]) -> LegalMoves:
        texts = {self.codec.reply(move): move for move in legal}
        return LegalMoves(ReplySet(texts), texts)


@dataclass(frozen=True)
class _LocalPlayer:
    """Plays one turn of a batch of episodes. `Policy.player` explains the fields."""

    policy: Policy
    sampling: Sampling
    sampler: Sampler | None
    allowed: ReplySet | None
    flag: str
    random_moves: float

    def __call__(self, episodes: Sequence[Episode], answer: Answer) -> None:
        engine = self.policy.engine
        is_first_turn = not any(episode.turns for episode in episodes)
        if is_first_turn and not self.sampler:
            engine.reset()
        prompts = self._prompts_that_fit(episodes, answer)

        # Long histories go on a few at a time, since all together would be computed anew.
        waiting = sorted(prompts, key=lambda episode: -len(episode.turns))
        count = len(waiting)
        if not is_first_turn:
            count = engine.kept_together([prompts[episode] for episode in waiting])
        for episode in waiting[count:]:
            answer(episode, LATER)

        free = {episode: prompts[episode] for episode in waiting[:count] if not episode.legal}
        if free:
            self._reply_freely(free, answer)
        listed = {episode: prompts[episode] for episode in waiting[:count] if episode.legal}
        if listed:
            self._make_legal_moves(listed, answer)

    def _prompts_that_fit(
        self, episodes: Sequence[Episode], answer: Answer
    ) -> dict[Episode, Tokens]:
        """Return each episode's prompt, and end those that have outgrown the model's context."""
        context = self.policy.context
        reply_tokens = self.sampling.max_new_tokens
        prompts = {}
        for episode in episodes:
            prompt = self.policy.codec.prompt(episode.messages, episode.tools)
            if not episode.turns and not self.policy.skips_long_prompts:
                name = episode.example.where or episode.example.id
                check_fits(name, prompt, reply_tokens, context, self.flag)
            if context and len(prompt) + reply_tokens > context:
                episode.unscored = not episode.turns
                answer(episode, None)
            else:
                prompts[episode] = prompt
        return prompts

    def _reply_freely(self, prompts: dict[Episode, Tokens], answer: Answer) -> None:
        allowed: list[Constraint | None] = []
        if self.allowed:
            allowed = [self.allowed] * len(prompts)
        elif self.policy.constraints:
            grammars = [self.policy.constraints.of(episode) for episode in prompts]
            if any(grammars):
                allowed = list(grammars)
        replies = self._sample(list(prompts.values()), self.sampling, allowed)
        for (episode, prompt), reply in zip(prompts.items(), replies, strict=True):
            answer(episode, self._read(episode, prompt, reply))

    def _make_legal_moves(self, prompts: dict[Episode, Tokens], answer: Answer) -> None:
        legal = [self.policy.legal_moves(episode.legal) for episode in prompts]
        longest = max(len(move) for moves in legal for move in moves.texts)
        sampling = replace(self.sampling, max_new_tokens=longest)
        replies = self._sample(list(prompts.values()), sampling, [moves.allowed for moves in legal])
        for (episode, prompt), moves, reply in zip(prompts.items(), legal, replies, strict=True):
            if self.random_moves and torch.rand(()) < self.random_moves:
                reply = list(moves.texts)[torch.randint(len(moves.texts), ())]
            answer(episode, Reply(moves.texts[reply], sampled=(prompt, reply)))

    def _sample(
        self, prompts: list[Tokens], sampling: Sampling, allowed: Sequence[Constraint | None]
    ) -> list[Tokens]:
        sample = self.sampler or self.policy.engine.sample
        return sample(prompts, sampling, allowed)

    def _read(self, episode: Episode, prompt: Tokens, reply: Tokens) -> Reply:
        """Turn sampled tokens into the text for transcripts and the message for the env."""
        codec = self.policy.codec
        stop_tokens = self.policy.stop_tokens
        said = [token for token in reply if token not in stop_tokens]
        text = codec.text(said, episode.messages)
        message = codec.message(said, episode.messages, episode.tools)
        is_plain_text = message == {"role": "assistant", "content": text}
        return Reply(
            text,
            cut_off=reply[-1] not in stop_tokens,
            sampled=(prompt, reply),
            message=None if is_plain_text else message,
        )
