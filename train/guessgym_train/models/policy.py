"""A local language model as a player: chats in, replies and their log-probabilities out."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from guessgym.episode import Answer, Episode, Player, Reply, openings
from guessgym.errors import InputError, warn
from guessgym.game import Case, Game
from guessgym_train.grpo.tree.drafts import KnownReplies
from guessgym_train.grpo.tree.logprobs import Pair, token_scores
from guessgym_train.grpo.tree.memory import TreeMemory
from guessgym_train.grpo.tree.sampler import Sampling, TreeSampler
from guessgym_train.grpo.tree.support import enable_tree
from guessgym_train.grpo.tree.trie import Tokens, within_budget
from guessgym_train.models.codec import ChatCodec

_PLAIN_BATCH = 16
_SAMPLED_PROMPTS = 20


def likely_replies(game: Game, codec: ChatCodec) -> list[Tokens]:
    """The game's choices as replies, or else a sample of its well-formed replies."""
    if game.task and game.choices:
        replies = [*map(game.task.reply, game.choices), *game.task.moves]
    else:
        rng, split = random.Random(0), "train" if game.size("train") else "eval"
        cases = [Case(split, n) for n in range(min(game.size(split), _SAMPLED_PROMPTS))]
        begun = openings(game, cases)
        replies = sorted({reply for e in begun for reply in game.blind_replies(e.env, rng)})
    return list(map(codec.reply, replies))


def check_fits(
    name: str, prompt: Tokens, reply_tokens: int, context: int | None, flag: str
) -> None:
    if context and len(prompt) + reply_tokens > context:
        raise InputError(
            f"{name}: the prompt is too long for the model. Its {len(prompt)} tokens and "
            f"{flag} {reply_tokens} exceed the context of {context}."
        )


def try_tree(model: Any, obstacle: str | None = None) -> str | None:
    """Put the model on the prefix tree, or say once why it stays off."""
    if reason := obstacle or enable_tree(model):
        warn(f"Not sharing prefixes, since {reason}. Falling back to the slower standard path.")
    return reason


class Policy:
    def __init__(
        self,
        model: Any,
        codec: ChatCodec,
        tree_obstacle: str | None,
        likely: Iterable[Tokens] = (),
        token_budget: int = 2048,
    ) -> None:
        self.model, self.codec, self.token_budget = model, codec, token_budget
        self.tree_obstacle, self.on_tree = tree_obstacle, tree_obstacle is None
        self.stop_tokens = codec.stop_tokens(model.generation_config.eos_token_id)
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._likely = KnownReplies(likely)
        self._sampler = TreeSampler(model, self.stop_tokens, token_budget, self._likely)

    def player(
        self,
        sampling: Sampling,
        generate: Callable[[list[Tokens]], list[Tokens]] | None = None,
        opening: str = "",
        flag: str = "--max_completion_length",
    ) -> Player:
        """Its replies begin with `opening`, and carry their prompt's and their own token ids."""
        memory, begun = TreeMemory(), self.codec.opening(opening) if opening else ()

        def play_turn(episodes: Sequence[Episode], answer: Answer) -> None:
            if not episodes[0].turns:
                memory.restart()
            asked = {}
            for episode in episodes:
                prompt = self.codec.prompt(episode.messages) + begun
                if not episode.turns:
                    name = episode.example.where or episode.example.id
                    check_fits(name, prompt, sampling.max_tokens, self.context, flag)
                if self.context and len(prompt) + sampling.max_tokens > self.context:
                    answer(episode, None)
                else:
                    asked[episode] = prompt
            if prompts := list(asked.values()):
                said = generate(prompts) if generate else self.generate(prompts, sampling, memory)
                for (episode, prompt), reply in zip(asked.items(), said, strict=True):
                    cut_off = reply[-1] not in self.stop_tokens
                    text = self.codec.text([t for t in begun + reply if t not in self.stop_tokens])
                    answer(episode, Reply(text, cut_off, sampled=(prompt, reply)))

        return play_turn

    def generate(
        self, prompts: Sequence[Tokens], sampling: Sampling, memory: TreeMemory | None = None
    ) -> list[Tokens]:
        if self.on_tree:
            return self._sampler.sample(prompts, sampling, memory or TreeMemory())
        batches = (prompts[i : i + _PLAIN_BATCH] for i in range(0, len(prompts), _PLAIN_BATCH))
        return [reply for batch in batches for reply in self._generate_plainly(batch, sampling)]

    def parts(self, pairs: Sequence[Pair]) -> list[list[Pair]]:
        """As many at a time as one backward pass holds. Off the tree, each holds a whole prompt."""
        if not self.on_tree:
            return [[pair] for pair in pairs]
        ordered = sorted(pairs)
        runs = within_budget([prompt + reply[:-1] for prompt, reply in ordered], self.token_budget)
        return [ordered[run] for run in runs]

    def reply_logprob(self, pairs: Sequence[Pair], memory: TreeMemory | None = None) -> Tensor:
        """The log-probability of each whole reply."""
        if self.on_tree:
            scores = token_scores(self.model, pairs, self.token_budget, memory=memory)[0]
            return torch.stack([part.sum() for part in scores.split([len(r) for _, r in pairs])])
        totals = []
        for prompt, reply in pairs:
            tokens = torch.tensor(prompt + reply, device=self.model.device)
            logits = self.model(input_ids=tokens[None, :-1], use_cache=False).logits
            logprobs = logits[0, -len(reply) :].float().log_softmax(-1)
            totals.append(logprobs.gather(1, tokens[-len(reply) :, None]).sum())
        return torch.stack(totals)

    def _generate_plainly(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Tokens]:
        tokenizer = self.codec.tokenizer
        inputs = tokenizer.pad(
            {"input_ids": [list(p) for p in prompts]}, padding_side="left", return_tensors="pt"
        )
        width = inputs["input_ids"].shape[1]
        randomness = {n: getattr(sampling, n) for n in ("temperature", "top_k", "top_p", "min_p")}
        config = GenerationConfig(
            max_new_tokens=sampling.max_tokens,
            do_sample=sampling.temperature > 0,
            repetition_penalty=1.0,
            eos_token_id=sorted(self.stop_tokens),
            pad_token_id=tokenizer.pad_token_id,
            **(randomness if sampling.temperature else {}),
        )

        def allowed(row: int, tokens: Tensor) -> list[int]:
            return self._likely.followers(tuple(tokens[width:].tolist())) or config.eos_token_id

        output = self.model.generate(
            **inputs.to(self.model.device),
            generation_config=config,
            prefix_allowed_tokens_fn=allowed if sampling.restricted else None,
        )
        replies = []
        for tokens in output[:, width:].tolist():
            end = next((i + 1 for i, token in enumerate(tokens) if token in self.stop_tokens), None)
            replies.append(tuple(tokens[:end]))
        return replies
