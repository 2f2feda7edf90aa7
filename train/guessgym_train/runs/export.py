"""A run as a plain transformers model, with its card and all that it needs to answer alike."""

import json
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData
from transformers import GenerationConfig

from guessgym.errors import InputError, warn
from guessgym.evaluation.statistics import written
from guessgym.files import write_atomically
from guessgym.task import Messages
from guessgym_train.engine.base import Sampling, Tokens
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.loading import adapter_base, load_for_inference, merged
from guessgym_train.models.vision import codec_for
from guessgym_train.runs import migrations
from guessgym_train.runs.card import Card
from guessgym_train.runs.folder import STAGES, RunFolder, saving
from guessgym_train.runs.prompts import TEXT_SLOT, filled
from guessgym_train.runs.record import RunRows
from guessgym_train.runs.rows import ROWS, trained_on

_CHECKED_TEXTS, _CHECKED_TOKENS = 3, 24
_LEAST_REPLY_TOKENS = 128


def export(
    adapter: str, out: Path, dtype: str, with_prompt: bool = False, trust: bool = False
) -> None:
    base, _ = adapter_base(adapter)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose another folder.")
    folder, card = RunFolder.holding(adapter), Card.of(adapter) or Card()
    prompt = _prompt_to_build_in(card, folder) if with_prompt else None
    model, tokenizer = load_for_inference(
        adapter, torch.float32, merge=False, base_fingerprint=card.base_fingerprint
    )
    codec = codec_for(adapter, model.config, tokenizer, card.template_options)
    stop_tokens = sorted(codec.stop_tokens(model.generation_config.eos_token_id))
    # Greedy, as the run was scored, whatever the base model's own sampling was.
    model.get_base_model().generation_config = GenerationConfig(
        do_sample=False,
        eos_token_id=stop_tokens,
        pad_token_id=tokenizer.pad_token_id,
        max_new_tokens=max(card.max_completion_length or 0, _LEAST_REPLY_TOKENS),
    )
    trials = _trials(folder, prompt or card.prompt, bare=with_prompt)
    expected = _replies(model, codec, [whole for whole, _ in trials], card.tools)
    card = replace(
        card, stop_tokens=stop_tokens, chat_template=tokenizer.chat_template, base_fingerprint=None
    )
    codec.use_template(_template(codec, card.template_options or {}, prompt, card.tools))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}") as scratch:
        with saving(draft := Path(scratch, "export")):
            merged(model).to(getattr(torch, dtype)).save_pretrained(draft)
            codec.save(draft)
        del model
        _check(draft, [sent for _, sent in trials], expected, exact=dtype == "float32")
        card.write(draft)
        RunFolder(draft).write(ROWS, RunRows(trained_on=sorted(trained_on(adapter, trust))))
        write_atomically(
            draft / "README.md", _model_card(Path(adapter), base, out.name, with_prompt)
        )
        out.mkdir(exist_ok=True)
        for file in draft.iterdir():
            shutil.move(file, out)


def _prompt_to_build_in(card: Card, folder: RunFolder | None) -> Messages:
    prompt = migrations.stored_prompt(folder.read_run()) if folder else None
    if not prompt or card.takes_photos:
        raise InputError(
            "--with-prompt needs a run whose prompt is made from one text. Export this one "
            "without it, and send the model its environment's own messages."
        )
    return prompt


def _template(
    codec: ChatCodec, options: dict[str, Any], prompt: Messages | None, tools: Any
) -> str:
    """The chat template, beginning by setting the run's options and tools, and any prompt."""
    literal = _jinja_literal
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {literal(value)} %}}{{%- endif %}}"
        for name, value in options.items()
    ]
    if tools:  # for a client that sends none
        lines.append(f"{{%- set tools = tools or {literal(tools)} %}}")
    if prompt:
        chat = [
            f"{{'role': {literal(role)}, 'content': "
            f"{' ~ text ~ '.join(map(literal, content.split(TEXT_SLOT)))}}}"
            for role, content in codec.accepted([(m["role"], m["content"]) for m in prompt])
        ]
        lines += [
            "{%- set asked = namespace(at=0) %}",  # tool calls and their results may follow it
            "{%- for each in messages %}{%- if each.role == 'user' %}",
            "{%- set asked.at = loop.index0 %}{%- endif %}{%- endfor %}",
            "{%- set given = messages[asked.at]['content'] %}",
            "{%- set whole = given if given is string else given | map(attribute='text') | join %}",
            "{%- set text = whole | trim %}",
            f"{{%- set messages = [{', '.join(chat)}] + messages[asked.at + 1 :] %}}",
        ]
    return "".join(lines) + str(codec.tokenizer.chat_template)


def _jinja_literal(value: Any) -> str:
    """JSON, but for the name of None."""
    written = json.dumps(value, ensure_ascii=False)
    return re.sub(r'"(?:\\.|[^"\\])*"|null', lambda m: "none" if m[0] == "null" else m[0], written)


def _trials(
    folder: RunFolder | None, prompt: Messages | None, bare: bool
) -> list[tuple[Messages, Messages]]:
    """Chats as the run saw them, each with the chat that a user of the export sends."""
    played = [r for stage in folder.read_stages().values() for r in stage] if folder else []
    texts = [rollout.text for rollout in played[:_CHECKED_TEXTS]] or ["Hello"]
    trials = []
    for text in texts:
        alone: Messages = [{"role": "user", "content": text.strip()}]
        usable = prompt and all(isinstance(message["content"], str) for message in prompt)
        whole = filled(prompt, text.strip()) if prompt and usable else alone
        trials.append((whole, alone if bare else whole))
    return trials


def _check(draft: Path, chats: list[Messages], expected: list[Tokens], exact: bool) -> None:
    model, tokenizer = load_for_inference(str(draft), torch.float32)
    codec = codec_for(str(draft), model.config, tokenizer, None)
    if _replies(model, codec, chats) == expected:
        return
    if exact:
        raise InputError("The merged model does not reply as the adapter does, so it was not kept.")
    warn("In 16 bits, the export's replies differ from the adapter's. Consider --dtype float32.")


def _replies(model: Any, codec: ChatCodec, chats: list[Messages], tools: Any = ()) -> list[Tokens]:
    sampling = Sampling(_CHECKED_TOKENS, model.generation_config.eos_token_id)
    return PlainEngine(model, 1).sample([codec.prompt(chat, tools) for chat in chats], sampling)


def _model_card(adapter: Path, base: str, name: str, with_prompt: bool) -> str:
    local = Path(base).is_absolute()
    metadata = ModelCardData(
        base_model=None if local else base, library_name="transformers", tags=["guessgym", "grpo"]
    )
    lines = [
        f"---\n{metadata.to_yaml()}\n---\n\n# {name}\n",
        f"`{Path(base).name if local else base}` with a guessgym LoRA adapter merged in. It loads "
        "with transformers; the base model's licence applies.\n",
    ]
    if (adapter / "summary.json").exists():
        summary = RunFolder(adapter).read("summary.json")
        metric = summary["success_metric"]
        takes = "a bare text, as its chat template adds" if with_prompt else "a chat with"
        lines += [
            f"It was trained on `{Path(summary['env_id']).name}` alone, and takes {takes} that "
            f"task's prompt. Scores are on {summary['eval_examples']} held-out examples, decoded "
            "greedily.\n",
            f"| | `{metric}` [95% interval] |\n|---|---|",
            *(
                f"| {STAGES.get(stage, stage)} | {written(scores[metric])} |"
                for stage, scores in (summary["intervals"] | summary["baselines"]).items()
                if scores
            ),
        ]
    return "\n".join(lines) + "\n"
