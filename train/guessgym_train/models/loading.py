"""Loading a tokenizer, a model and its adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.pytorch_utils import Conv1D

from guessgym.errors import InputError
from guessgym_train.engine.tree.forward import decoder_layers

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message['content'] }}\n\n{% endfor %}"


@contextmanager
def loading(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"{name}: no such model folder.")
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if isinstance(error, InputError):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Could not load the model {name!r}: {cause}") from None


def load_tokenizer(name: str, **options: Any) -> Any:
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", **options)
    if not tokenizer.chat_template:
        begins = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        tokenizer.chat_template = ("{{ bos_token }}" if begins else "") + _PLAIN_TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_config(name: str, **options: Any) -> Any:
    with loading(name):
        return AutoConfig.from_pretrained(name, **options)


def sees(config: Any) -> bool:
    """Whether it is of the families that place a photo's features as they do words."""
    return config.model_type in ("idefics3", "smolvlm")


def load_model(name: str, dtype: torch.dtype, **options: Any) -> Any:
    # An adapter records this name, and must find its base from any working folder.
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    with loading(name):
        hub = {name: options[name] for name in ("revision", "trust_remote_code") if name in options}
        kind = (
            AutoModelForImageTextToText if sees(load_config(name, **hub)) else AutoModelForCausalLM
        )
        return kind.from_pretrained(source, dtype=dtype, **options)


def adapter_base(folder: str | Path) -> tuple[str, str | None]:
    """The name and revision of the model that an adapter was trained on."""
    if not Path(folder, "adapter_config.json").exists():
        raise InputError(f"{folder}: no adapter there (adapter_config.json is missing).")
    config = PeftConfig.from_pretrained(str(folder))
    return config.base_model_name_or_path, config.revision


def fit_padding(tokenizer: Any, model: Any) -> None:
    """A pad token that was added to the tokenizer alone has no embedding."""
    if tokenizer.pad_token_id >= len(model.get_input_embeddings().weight):
        tokenizer.pad_token = tokenizer.eos_token


def load_adapter(model: Any, folder: str, **options: Any) -> Any:
    try:
        with loading(folder):
            return PeftModel.from_pretrained(model, folder, **options)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[:30])
        raise InputError(f"{folder} does not fit {model.name_or_path}: {cause}") from None


def merged(model: Any) -> Any:
    """The plain model with the adapter in its weights."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if hasattr(embedding, "base_layer") or hasattr(head, "base_layer"):
        # An update to one must not reach the other through their tied weights.
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def load_for_inference(name: str, dtype: torch.dtype, merge: bool = True) -> tuple[Any, Any]:
    """A hub model, a model folder or an adapter's folder, with its tokenizer."""
    if not any(Path(name, file).exists() for file in ("adapter_config.json", "run.json")):
        model, tokenizer = load_model(name, dtype), load_tokenizer(name)
    else:
        base, revision = adapter_base(name)
        model = load_adapter(load_model(base, dtype, revision=revision), name)
        own = Path(name, "tokenizer_config.json").exists()
        tokenizer = load_tokenizer(name) if own else load_tokenizer(base, revision=revision)
        if merge and dtype == torch.float32:  # in 16 bits, a small update would round away
            model = merged(model)
    fit_padding(tokenizer, model)
    return model.requires_grad_(False), tokenizer


def add_adapter(
    model: Any,
    rank: int,
    alpha: int,
    modules: list[str] | None,
    top_layers: int,
    revision: str | None,
) -> Any:
    layers = decoder_layers(model)
    linear = {
        name.rpartition(".")[2]: isinstance(module, Conv1D)
        for layer in layers
        for name, module in layer.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    depths = list(range(len(layers)))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=sorted(linear) if modules in (None, ["all-linear"]) else modules,
        layers_to_transform=depths[-top_layers:] if 0 < top_layers < len(layers) else None,
        exclude_modules=".*(vision_model|connector).*" if sees(model.config) else None,
        fan_in_fan_out=any(linear.values()),
    )
    try:
        return get_peft_model(model, config, revision=revision)
    except ValueError as error:
        raise InputError(f"Could not add the LoRA adapter: {error}") from None
