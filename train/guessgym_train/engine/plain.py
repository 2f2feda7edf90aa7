"""The engine for any model: transformers' own `generate` and forward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from guessgym_train.engine.base import Engine, Logits, Sampling, Scoring, ScoringPass
from guessgym_train.engine.constraints import Constraint
from guessgym_train.engine.safety import without_adapter
from guessgym_train.engine.tokens import Pair, Tokens

_SAMPLING_BUDGETS = 4  # Sampling keeps no activations, so it takes more rows than scoring does.
_PADDING = -1


class PlainEngine(Engine):
    """Runs padded batches through the model as it is, and shares no prefix."""

    def sample(
        self,
        prompts: Sequence[Tokens],
        sampling: Sampling,
        allowed: Sequence[Constraint | None] = (),
    ) -> list[Tokens]:
        """Return a reply to each prompt, with its stop token."""
        replies = []
        for rows in _batches(prompts, _SAMPLING_BUDGETS * self.token_budget):
            replies += self._generate(prompts[rows], sampling, allowed[rows])
        return replies

    @torch.no_grad()
    def states(self, sequences: Sequence[Tokens]) -> Iterator[Tensor]:
        """Yield, for each sequence in turn, the last hidden state of every token."""
        decoder = without_adapter(self.model).get_decoder()
        for rows in _batches(sequences, self.token_budget):
            inputs = self._inputs(sequences[rows], "right")
            hidden = decoder(**inputs, use_cache=False).last_hidden_state
            for states, tokens in zip(hidden, sequences[rows], strict=True):
                yield states[: len(tokens)]

    def _generate(
        self,
        prompts: Sequence[Tokens],
        sampling: Sampling,
        constraints: Sequence[Constraint | None],
    ) -> list[Tokens]:
        inputs = self._inputs(prompts, "left")
        width = inputs["input_ids"].shape[1]
        constrainer = _Constrainer(constraints, sampling, width)
        processors = LogitsProcessorList()
        if any(constraints):
            processors.append(constrainer)
            sampling = replace(sampling, suppress_tokens=None)  # The constrainer sees to these.
        output = self.model.generate(
            **inputs,
            generation_config=_generation_config(sampling),
            logits_processor=processors,
        )
        return [
            until_stop(tokens[: constrainer.dead_ends.get(row)], sampling.eos_token_id)
            for row, tokens in enumerate(output[:, width:].tolist())
        ]

    def _passes(self, pairs: list[Pair], scoring: Scoring) -> Iterator[ScoringPass]:
        sequences = [prompt + reply for prompt, reply in pairs]
        for rows in _batches(sequences, self.token_budget):
            run = partial(self._logits, pairs[rows], scoring.balancing_loss)
            yield ScoringPass(pairs[rows], run)

    def _logits(self, pairs: list[Pair], balancing_loss: bool) -> Logits:
        """Run the model, and its head from the first position that predicts a reply token."""
        inputs = self._inputs([prompt + reply[:-1] for prompt, reply in pairs], "right")
        shortest_prompt = min(len(prompt) for prompt, _ in pairs)
        kept = inputs["input_ids"].shape[1] - shortest_prompt + 1
        routing = {"output_router_logits": True} if balancing_loss else {}
        output = self.model(**inputs, **routing, use_cache=False, logits_to_keep=kept)
        predictors: list[int] = []
        for row, (prompt, reply) in enumerate(pairs):
            first = row * kept + len(prompt) - shortest_prompt
            predictors += range(first, first + len(reply))
        logits = output.logits[:, -kept:].flatten(0, 1)
        return Logits(
            logits, torch.tensor(predictors, device=logits.device), output.get("aux_loss")
        )

    def _inputs(
        self, sequences: Sequence[Tokens], padded_side: Literal["left", "right"]
    ) -> dict[str, Tensor]:
        rows = [torch.tensor(tokens) for tokens in sequences]
        ids = pad_sequence(rows, batch_first=True, padding_value=_PADDING, padding_side=padded_side)
        ids = ids.to(self.model.device)
        return {"input_ids": ids.clamp(min=0), "attention_mask": (ids != _PADDING).long()}


class _Constrainer(LogitsProcessor):
    """Bars the tokens that each row's constraint does not allow, in one call of `generate`."""

    def __init__(
        self, constraints: Sequence[Constraint | None], sampling: Sampling, prompt_width: int
    ) -> None:
        # A row is here until it ends. What `generate` draws for it after that is cut off.
        self._states = {row: each.start() for row, each in enumerate(constraints) if each}
        self._stops = sampling.eos_token_id
        self._suppressed = list(sampling.suppress_tokens or ())
        self._prompt_width = prompt_width
        self.dead_ends: dict[int, int] = {}  # the length of each reply that nothing may follow

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        length = input_ids.shape[1] - self._prompt_width
        if length:
            self._advance(input_ids[:, -1].tolist())
        barred = torch.zeros(logits.shape, dtype=torch.bool)
        barred[:, self._suppressed] = True
        for row, state in list(self._states.items()):
            if len(state.allowed):
                barred[row] = True
                barred[row, state.allowed] = False
            else:
                self.dead_ends[row] = length
                del self._states[row]
        return logits.masked_fill(barred.to(logits.device), -torch.inf)

    def _advance(self, tokens: list[int]) -> None:
        self._states = {
            row: state.after(tokens[row])
            for row, state in self._states.items()
            if tokens[row] not in self._stops
        }


def _generation_config(sampling: Sampling) -> GenerationConfig:
    settings = asdict(sampling)
    if not sampling.temperature:  # transformers warns of settings that greedy decoding ignores.
        settings = {name: settings[name] for name in ("max_new_tokens", "suppress_tokens")}
    settings["eos_token_id"] = list(sampling.eos_token_id) or None
    return GenerationConfig(
        do_sample=sampling.temperature > 0, pad_token_id=0, repetition_penalty=1.0, **settings
    )


def _batches(sequences: Sequence[Tokens], token_budget: int) -> Iterator[slice]:
    """Cut the sequences into batches that stay within the budget when they are padded."""
    longest = max(map(len, sequences), default=1)
    size = max(token_budget // longest, 1)
    for start in range(0, len(sequences), size):
        yield slice(start, start + size)


def until_stop(tokens: Sequence[int], stops: Sequence[int]) -> Tokens:
    """Return the tokens up to the first stop token, with that token."""
    for length, token in enumerate(tokens, 1):
        if token in stops:
            return tuple(tokens[:length])
    return tuple(tokens)
