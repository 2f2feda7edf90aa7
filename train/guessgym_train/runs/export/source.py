"""Opening a run for an export of any format."""

from dataclasses import dataclass

import torch
from peft import PeftModel

from guessgym.errors import InputError
from guessgym.task import Messages
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.loading import load_for_inference
from guessgym_train.models.vision import codec_for
from guessgym_train.runs import migrations
from guessgym_train.runs.card import Card
from guessgym_train.runs.export.built_in import BuiltIn
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.prompts import TEXT_SLOT

_LEAST_REPLY_TOKENS = 128


@dataclass(frozen=True)
class Source:
    """A run's model, whose adapter is not yet merged, and how it was prompted and decoded."""

    model: PeftModel
    codec: ChatCodec
    card: Card
    built_in: BuiltIn
    stop_tokens: list[int]

    @property
    def reply_limit(self) -> int:
        """The most tokens of a reply, unless a client sets a limit of its own."""
        return max(self.card.max_completion_length or 0, _LEAST_REPLY_TOKENS)


def open_source(adapter: str, with_prompt: bool) -> Source:
    """Load an adapter in float32. One that does not fit its base's present weights is refused."""
    card = Card.of(adapter) or Card()
    built_in = BuiltIn(
        template_options=card.template_options or {},
        tools=card.tools,
        system=card.system or _system_message_of(card.prompt),
        prompt=_prompt_to_build_in(adapter, card) if with_prompt else None,
    )
    model, tokenizer = load_for_inference(
        adapter, torch.float32, merge=False, base_fingerprint=card.base_fingerprint
    )
    codec = codec_for(adapter, model.config, tokenizer, card.template_options)
    stop_tokens = sorted(codec.stop_tokens(model.generation_config.eos_token_id))
    return Source(model, codec, card, built_in, stop_tokens)


def _system_message_of(prompt: Messages | None) -> str | None:
    """Return the text with which the prompt begins, if that is a system message for every row."""
    if not prompt or prompt[0]["role"] != "system":
        return None
    content = prompt[0]["content"]
    return content if isinstance(content, str) and TEXT_SLOT not in content else None


def _prompt_to_build_in(adapter: str, card: Card) -> Messages:
    folder = RunFolder.holding(adapter)
    prompt = migrations.stored_prompt(folder.read_run()) if folder else None
    if not prompt or card.takes_photos:
        raise InputError(
            "--with-prompt needs a run whose prompt is made from one text. Export this one "
            "without it, and send the model its environment's own messages."
        )
    return prompt
