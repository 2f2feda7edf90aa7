"""A run as a folder that transformers loads with `from_pretrained`."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedModel

from guessgym.errors import InputError, warn
from guessgym.files import write_atomically
from guessgym.task import Messages
from guessgym_train.engine.base import Sampling, Tokens
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.models.loading import adapter_base, load_for_inference, merged
from guessgym_train.models.vision import codec_for
from guessgym_train.runs.export.model_card import model_card
from guessgym_train.runs.export.source import Source, open_source
from guessgym_train.runs.folder import RunFolder, saving
from guessgym_train.runs.prompts import filled
from guessgym_train.runs.record import RunRows
from guessgym_train.runs.rows import ROWS, trained_on

_CHECKED_TEXTS = 3
_CHECKED_TOKENS = 24  # of each reply


class _Trial(NamedTuple):
    """A chat that a client sends to the export, and the adapter's reply to its own form of it."""

    chat: Messages
    reply: Tokens


def export(
    adapter: str, out: Path, dtype: str, with_prompt: bool = False, trust: bool = False
) -> None:
    """Write the adapter, merged into its base, to a new folder. A failure leaves no file there."""
    base, _ = adapter_base(adapter)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose another folder.")
    source = open_source(adapter, with_prompt)
    trials = _trials(source, _held_out_texts(adapter))

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}") as scratch:
        draft = Path(scratch, "export")
        _save(source, draft, getattr(torch, dtype))
        del source  # The check loads the model again, and memory may not hold two.
        _check(draft, trials, is_exact=dtype == "float32")

        RunFolder(draft).write(ROWS, RunRows(trained_on=sorted(trained_on(adapter, trust))))
        write_atomically(draft / "README.md", model_card(adapter, base, out.name, with_prompt))
        out.mkdir(exist_ok=True)
        for file in draft.iterdir():
            shutil.move(file, out)


def _save(source: Source, folder: Path, dtype: torch.dtype) -> None:
    """Write the merged model, its tokenizer and its card."""
    codec = source.codec
    card = replace(
        source.card,
        stop_tokens=source.stop_tokens,
        chat_template=codec.tokenizer.get_chat_template(tools=list(source.card.tools) or None),
        base_fingerprint=None,
    )
    codec.use_template(source.built_in.chat_template(codec))

    model = merged(source.model).to(dtype)
    # It decodes greedily, as the run was scored, whatever the base model's own sampling was.
    model.generation_config = GenerationConfig(
        do_sample=False,
        eos_token_id=source.stop_tokens,
        pad_token_id=codec.tokenizer.pad_token_id,
        max_new_tokens=source.reply_limit,
    )
    with saving(folder):
        model.save_pretrained(folder)
        codec.save(folder)
    card.write(folder)


def _held_out_texts(adapter: str) -> list[str]:
    """Return a few texts that the run was scored on, or a stand-in if it has none."""
    folder = RunFolder.holding(adapter)
    stages = folder.read_stages().values() if folder else []
    texts = [rollout.text.strip() for rollouts in stages for rollout in rollouts]
    return texts[:_CHECKED_TEXTS] or ["Hello"]


def _trials(source: Source, texts: Sequence[str]) -> list[_Trial]:
    """Ask the adapter about each text."""
    whole_chats = [_as_the_run_asked(source, text) for text in texts]
    prompts = [source.codec.prompt(chat, source.card.tools) for chat in whole_chats]
    replies = _greedy_replies(source.model, prompts, source.stop_tokens)

    sent_chats = whole_chats
    if source.built_in.prompt:
        sent_chats = [[{"role": "user", "content": text}] for text in texts]
    return [_Trial(chat, reply) for chat, reply in zip(sent_chats, replies, strict=True)]


def _as_the_run_asked(source: Source, text: str) -> Messages:
    prompt = source.built_in.prompt or source.card.prompt
    if prompt and not source.card.takes_photos:
        return filled(prompt, text)
    chat: Messages = [{"role": "user", "content": text}]
    if source.built_in.system:
        chat.insert(0, {"role": "system", "content": source.built_in.system})
    return chat


def _check(folder: Path, trials: Sequence[_Trial], is_exact: bool) -> None:
    """Load the export as its users will, and see that it replies as the adapter did."""
    model, tokenizer = load_for_inference(str(folder), torch.float32)
    codec = codec_for(str(folder), model.config, tokenizer, None)
    prompts = [codec.prompt(trial.chat) for trial in trials]
    replies = _greedy_replies(model, prompts, model.generation_config.eos_token_id)
    if replies == [trial.reply for trial in trials]:
        return
    if is_exact:
        raise InputError("The merged model does not reply as the adapter does, so it was not kept.")
    warn("In 16 bits, the export's replies differ from the adapter's. Consider --dtype float32.")


def _greedy_replies(
    model: PreTrainedModel, prompts: list[Tokens], stop_tokens: list[int]
) -> list[Tokens]:
    return PlainEngine(model, 1).sample(prompts, Sampling(_CHECKED_TOKENS, stop_tokens))
