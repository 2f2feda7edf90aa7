"""Loading a tokenizer, a model and its adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from guessgym.errors import InputError
from guessgym_train.lean_lora import use_lean_lora
from guessgym_train.tree.frozen import decoder_layers

_PLAIN_TEMPLATE = "{% for message in messages %}{{ message['content'] }}\n\n{% endfor %}"


@contextmanager
def loading(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"{name}: no such model folder.")
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Could not load the model {name!r}: {cause}") from None


def load_tokenizer(name: str, **options: Any) -> Any:
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", **options)
    tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def context_length(name: str, **options: Any) -> int | None:
    with loading(name):
        config = AutoConfig.from_pretrained(name, **options).get_text_config()
    return getattr(config, "max_position_embeddings", None)


def load_model(name: str, dtype: torch.dtype, **options: Any) -> Any:
    # An adapter records this name, and must find its base from any working folder.
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    with loading(name):
        return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)


def adapter_base(folder: str | Path) -> tuple[str, str | None]:
    """The name and revision of the model that an adapter was trained on."""
    if not Path(folder, "adapter_config.json").exists():
        raise InputError(f"{folder}: no adapter there (adapter_config.json is missing).")
    config = PeftConfig.from_pretrained(str(folder))
    return config.base_model_name_or_path, config.revision


def load_for_inference(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """A hub model, a model folder or an adapter's folder, with its tokenizer."""
    if not any(Path(name, file).exists() for file in ("adapter_config.json", "run.json")):
        return load_model(name, dtype), load_tokenizer(name)
    base, revision = adapter_base(name)
    model = PeftModel.from_pretrained(load_model(base, dtype, revision=revision), name)
    own_tokenizer = Path(name, "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(name) if own_tokenizer else load_tokenizer(base, revision=revision)
    if dtype == torch.float32:
        return model.merge_and_unload(), tokenizer
    use_lean_lora(model)  # merged into 16 bits, a small update would round away
    return model.get_base_model(), tokenizer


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
        fan_in_fan_out=any(linear.values()),
    )
    try:
        return get_peft_model(model, config, revision=revision)
    except ValueError as error:
        raise InputError(f"Could not add the LoRA adapter: {error}") from None
