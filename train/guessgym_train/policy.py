"""A local language model as a player: text in, replies and their log-probabilities out."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from guessgym.errors import InputError, warn
from guessgym.task import Messages, Task
from guessgym_train.tree.logprobs import Pair, reply_logprobs
from guessgym_train.tree.sampler import Sampling, TreeSampler
from guessgym_train.tree.support import enable_tree
from guessgym_train.tree.trie import Tokens

_PLAIN_BATCH = 16


class ChatCodec:
    """Tokenises chats and replies as TRL does, each distinct chat once."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any] | None = None) -> None:
        self.tokenizer, self._options = tokenizer, template_options or {}
        self._prompts: dict[tuple[tuple[str, str], ...], Tokens] = {}
        opening = self._render([{"role": "user", "content": "?"}])
        self._opens_reasoning = opening.rstrip().endswith("<think>")

    def prompt(self, messages: Messages) -> Tokens:
        key = tuple((message["role"], message["content"]) for message in messages)
        if key not in self._prompts:
            self._prompts[key] = self._encode(self._render(messages))
        return self._prompts[key]

    def reply(self, text: str) -> Tokens:
        if self._opens_reasoning:
            text = text.removeprefix("<think>") if text.startswith("<think>") else f"</think>{text}"
        return (*self._encode(text), self.tokenizer.eos_token_id)

    def text(self, reply: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(reply, skip_special_tokens=True)
        # Otherwise reasoning that was cut off would be read as the answer.
        return f"<think>{text}" if self._opens_reasoning else text

    def likely_replies(self, task: Task[Any]) -> list[Tokens]:
        """The task's choices as replies, or else a sample of its well-formed replies."""
        rng = random.Random(0)
        examples = (task.examples("train") or task.examples("eval"))[:20]
        answers = task.choices or sorted({a for e in examples for a in task.blind_answers(e, rng)})
        return [self.reply(task.reply(answer)) for answer in answers]

    def _render(self, messages: Messages) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **self._options
        )
        return text

    def _encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def check_fits(
    name: str, prompt: Tokens, reply_tokens: int, context: int | None, flag: str
) -> None:
    if context and len(prompt) + reply_tokens > context:
        raise InputError(
            f"{name}: the prompt is too long for the model. Its {len(prompt)} tokens and "
            f"{flag} {reply_tokens} exceed the context of {context}."
        )


def try_tree(model: Any, obstacle: str | None = None) -> bool:
    """Put the model on the prefix tree, or say once why it stays off."""
    if reason := obstacle or enable_tree(model):
        warn(f"Not sharing prefixes, since {reason}. Falling back to the slower standard path.")
    return reason is None


class Policy:
    def __init__(
        self,
        model: Any,
        codec: ChatCodec,
        on_tree: bool,
        likely_replies: Iterable[Tokens] = (),
        token_budget: int = 2048,
    ) -> None:
        self.model, self.codec, self.on_tree = model, codec, on_tree
        self.token_budget = token_budget
        declared = model.generation_config.eos_token_id
        declared = declared if isinstance(declared, list) else [declared]
        self.stop_tokens = {codec.tokenizer.eos_token_id, *declared} - {None}
        self._sampler = TreeSampler(model, self.stop_tokens, token_budget, likely_replies)

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Tokens]:
        if self.on_tree:
            return self._sampler.sample(prompts, sampling)
        batches = (prompts[i : i + _PLAIN_BATCH] for i in range(0, len(prompts), _PLAIN_BATCH))
        return [reply for batch in batches for reply in self._generate_plainly(batch, sampling)]

    def reply_logprob(self, pairs: Sequence[Pair]) -> Tensor:
        """The log-probability of each whole reply."""
        if self.on_tree:
            width = max(len(reply) for _, reply in pairs)
            return reply_logprobs(self.model, pairs, width, self.token_budget)[0].sum(dim=1)
        totals = []
        for prompt, reply in pairs:
            tokens = torch.tensor(prompt + reply, device=self.model.device)
            logits = self.model(input_ids=tokens[None, :-1], use_cache=False).logits[
                0, -len(reply) :
            ]
            totals.append(
                logits.float().log_softmax(-1).gather(1, tokens[-len(reply) :, None]).sum()
            )
        return torch.stack(totals)

    def _generate_plainly(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Tokens]:
        tokenizer = self.codec.tokenizer
        inputs = tokenizer.pad(
            {"input_ids": [list(p) for p in prompts]}, padding_side="left", return_tensors="pt"
        )
        randomness = {"temperature": sampling.temperature, "top_k": 0, "top_p": 1.0}
        config = GenerationConfig(
            max_new_tokens=sampling.max_tokens,
            do_sample=sampling.temperature > 0,
            repetition_penalty=1.0,
            eos_token_id=sorted(self.stop_tokens),
            pad_token_id=tokenizer.pad_token_id,
            **(randomness if sampling.temperature else {}),
        )
        output = self.model.generate(**inputs.to(self.model.device), generation_config=config)
        replies = []
        for tokens in output[:, inputs["input_ids"].shape[1] :].tolist():
            end = next((i + 1 for i, token in enumerate(tokens) if token in self.stop_tokens), None)
            replies.append(tuple(tokens[:end]))
        return replies
