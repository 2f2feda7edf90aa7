"""The engine for any model: transformers' own `generate` and forward pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from guessgym_train.engine.base import Engine, Logits, Pair, ReplySet, Sampling, Scoring, Tokens
from guessgym_train.engine.safety import without_adapter


class PlainEngine(Engine):
    def sample(
        self, prompts: Sequence[Tokens], sampling: Sampling, allowed: Sequence[ReplySet] = ()
    ) -> list[Tokens]:
        size = self._rows_at_once(prompts, 4)
        parts = (slice(start, start + size) for start in range(0, len(prompts), size))
        return [r for part in parts for r in self._generate(prompts[part], sampling, allowed[part])]

    @torch.no_grad()
    def states(self, sequences: Sequence[Tokens]) -> Iterator[Tensor]:
        size, decoder = self._rows_at_once(sequences, 1), without_adapter(self.model).get_decoder()
        for part in (sequences[start : start + size] for start in range(0, len(sequences), size)):
            hidden = decoder(**self._inputs(part, "right"), use_cache=False).last_hidden_state
            yield from (row[: len(tokens)] for row, tokens in zip(hidden, part, strict=True))

    def _generate(
        self, prompts: Sequence[Tokens], sampling: Sampling, allowed: Sequence[ReplySet]
    ) -> list[Tokens]:
        inputs, stops = self._inputs(prompts, "left"), list(sampling.eos_token_id)
        width, settings = inputs["input_ids"].shape[1], asdict(sampling)
        if not sampling.temperature:
            settings = {"max_new_tokens": sampling.max_new_tokens}
        settings |= {"eos_token_id": stops or None, "pad_token_id": 0, "repetition_penalty": 1.0}

        def followers(row: int, tokens: Tensor) -> list[int]:
            return allowed[row].followers(tuple(tokens[width:].tolist())) or stops

        output = self.model.generate(
            **inputs,
            generation_config=GenerationConfig(do_sample=sampling.temperature > 0, **settings),
            prefix_allowed_tokens_fn=followers if allowed else None,
        )
        return [until_stop(tokens, stops) for tokens in output[:, width:].tolist()]

    def _passes(
        self, pairs: list[Pair], scoring: Scoring
    ) -> Iterator[tuple[list[Pair], Callable[[], Logits]]]:
        size = self._rows_at_once([prompt + reply for prompt, reply in pairs], 1)
        for start in range(0, len(pairs), size):
            part = pairs[start : start + size]
            yield part, partial(self._logits, part, scoring.balancing_loss)

    def _logits(self, pairs: list[Pair], balancing_loss: bool) -> Logits:
        inputs = self._inputs([prompt + reply[:-1] for prompt, reply in pairs], "right")
        first = min(len(prompt) for prompt, _ in pairs) - 1
        kept = inputs["input_ids"].shape[1] - first
        routing = {"output_router_logits": True} if balancing_loss else {}
        output = self.model(**inputs, **routing, use_cache=False, logits_to_keep=kept)
        starts = (row * kept + len(prompt) - 1 - first for row, (prompt, _) in enumerate(pairs))
        rows = [at + n for at, (_, r) in zip(starts, pairs, strict=True) for n in range(len(r))]
        logits = output.logits[:, -kept:].flatten(0, 1)
        return Logits(logits, torch.tensor(rows, device=logits.device), output.get("aux_loss"))

    def _inputs(self, sequences: Sequence[Tokens], side: str) -> dict[str, Tensor]:
        self.before_pass()
        ids = pad_sequence(list(map(torch.tensor, sequences)), True, -1, side).to(self.model.device)
        return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}

    def _rows_at_once(self, sequences: Sequence[Tokens], budgets: int) -> int:
        return max(budgets * self.token_budget // max(map(len, sequences), default=1), 1)


def until_stop(tokens: Sequence[int], stops: Sequence[int]) -> Tokens:
    return tuple(tokens[: next((n + 1 for n, token in enumerate(tokens) if token in stops), None)])
