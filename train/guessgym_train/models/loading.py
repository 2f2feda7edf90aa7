"""Loading a tokenizer, a model and its adapter."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from guessgym.errors import InputError, first_few
from guessgym_train.models.hub import commit_of, source_of
from guessgym_train.models.lora import lora_config

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message['content'] }}\n\n{% endfor %}"
_FINGERPRINT_SAMPLES = 4096  # of each matrix


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failure to load the model `name` into an error that names it."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"{name}: no such model folder.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Could not load the model {name!r}: {cause}") from None


def resolved_revision(name: str, revision: str | None) -> str | None:
    """Return the commit of a Hub model that loads now, so that a run can ask for it again.

    A folder has no commit, and for it `revision` is returned as it is.
    """
    if Path(name).is_dir():
        return revision
    with loading(name):
        return commit_of(name, revision) or revision


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """Load a tokenizer, and give it a chat template and a pad token if it lacks them."""
    with loading(name):
        source = source_of(name, options.get("revision"))
        tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left", **options)
    if not tokenizer.chat_template:
        tokenizer.chat_template = _PLAIN_TEMPLATE
        if tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id:
            tokenizer.chat_template = "{{ bos_token }}" + _PLAIN_TEMPLATE
    if not tokenizer.pad_token:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_processor(name: str, **options: Any) -> ProcessorMixin:
    """Load what turns images and text into the inputs of a vision model."""
    with loading(name):
        return AutoProcessor.from_pretrained(source_of(name, options.get("revision")), **options)


def load_config(name: str, **options: Any) -> PretrainedConfig:
    """Load a model's config, without its weights."""
    with loading(name):
        config = AutoConfig.from_pretrained(source_of(name, options.get("revision")), **options)
    config.name_or_path = name
    return config


def sees(config: PretrainedConfig) -> bool:
    """Tell whether the model is of a family that places a photo's features as it does words."""
    return config.model_type in ("idefics3", "smolvlm")


def load_model(name: str, dtype: torch.dtype | str, **options: Any) -> PreTrainedModel:
    """Load a model from the Hub or a folder. `options` go to `from_pretrained`."""
    hub_options = {key: options[key] for key in ("revision", "trust_remote_code") if key in options}
    config = load_config(name, **hub_options)
    auto_class = AutoModelForImageTextToText if sees(config) else AutoModelForCausalLM
    with loading(name):
        source = source_of(name, options.get("revision"))
        model, report = auto_class.from_pretrained(
            source, dtype=dtype, output_loading_info=True, **options
        )
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise InputError(f"{name} lacks the weights {first_few(sorted(report['missing_keys']))}.")
    # An adapter records this name, and must find its base from any working folder.
    model.name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
    model.config.name_or_path = model.name_or_path
    return model


def fit_padding(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
    """Pad with the end token if the tokenizer's pad token has no embedding in the model."""
    if tokenizer.pad_token_id >= len(model.get_input_embeddings().weight):
        tokenizer.pad_token = tokenizer.eos_token


def fingerprint_of(model: torch.nn.Module) -> str:
    """Return a hash of the base weights that neither their dtype nor an adapter changes.

    It reads a sample of each matrix. Rounding keeps a weight's sign, while any training flips
    some. So the hash is of the signs, and of the weights' rough size.
    """
    digests = []
    total_size = 0.0
    for name, weight in model.named_parameters():
        if weight.ndim < 2 or "lora_" in name or "modules_to_save" in name:
            continue
        # An odd stride reaches every column.
        stride = (weight.numel() // _FINGERPRINT_SAMPLES) | 1
        sample = weight.detach().flatten()[::stride].float().cpu()
        digests.append(hashlib.sha256(sample.signbit().numpy().tobytes()).hexdigest())
        total_size += sample.abs().mean().item()
    rough_size = round(4 * math.log2(total_size)) if 0 < total_size < math.inf else None
    return hashlib.sha256(f"{sorted(digests)}{rough_size}".encode()).hexdigest()[:16]


def require_same_base(model: PreTrainedModel, base_fingerprint: str | None, adapter: str) -> None:
    """Refuse a model whose weights are not those that the adapter was trained on, if known."""
    if base_fingerprint and fingerprint_of(model) != base_fingerprint:
        raise InputError(
            f"{adapter} was trained on other weights than {model.name_or_path} has now. "
            "Put the original model back, or train again."
        )


def adapter_base(folder: str | Path) -> tuple[str, str | None]:
    """Return the name and revision of the model that an adapter was trained on."""
    if not Path(folder, "adapter_config.json").exists():
        raise InputError(f"{folder}: no adapter there (adapter_config.json is missing).")
    config = PeftConfig.from_pretrained(str(folder))
    return config.base_model_name_or_path, config.revision


def add_adapter(
    model: PreTrainedModel,
    rank: int,
    alpha: int,
    modules: list[str] | None,
    top_layers: int,
    revision: str | None,
) -> PeftModel:
    """Return the model with a new LoRA adapter, as `lora_config` describes it."""
    config = lora_config(model, rank, alpha, modules, top_layers)
    try:
        adapted = get_peft_model(model, config, revision=revision)
    except ValueError as error:
        raise InputError(f"Could not add the LoRA adapter: {error}") from None
    return _with_safe_defaults(adapted)


def load_adapter(model: PreTrainedModel, folder: str, **options: Any) -> PeftModel:
    """Return the model with a stored adapter, whose tensors must be exactly those expected."""
    with _loading_adapter(folder, model):
        adapted = PeftModel.from_pretrained(model, folder, strict_adapter_check="error", **options)
    return _with_safe_defaults(adapted)


def merged(model: PeftModel) -> PreTrainedModel:
    """Return the plain model, with the adapter added into its weights."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if hasattr(embedding, "base_layer") or hasattr(head, "base_layer"):
        # An update to one must not reach the other through their tied weights.
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def load_for_inference(
    name: str, dtype: torch.dtype, merge: bool = True, base_fingerprint: str | None = None
) -> tuple[PreTrainedModel | PeftModel, PreTrainedTokenizerBase]:
    """Load a Hub model, a model's folder or an adapter's folder, and its tokenizer.

    An adapter is refused if `base_fingerprint` is given and its base model has another.
    """
    is_adapter = Path(name, "adapter_config.json").exists() or Path(name, "run.json").exists()
    if is_adapter:
        base, revision = adapter_base(name)
        model = load_model(base, dtype, revision=revision)
        require_same_base(model, base_fingerprint, name)
        model = load_adapter(model, name)
        if Path(name, "tokenizer_config.json").exists():
            tokenizer = load_tokenizer(name)
        else:
            tokenizer = load_tokenizer(base, revision=revision)
        if merge and dtype == torch.float32:  # in 16 bits, a small update would round away
            model = merged(model)
    else:
        model = load_model(name, dtype)
        tokenizer = load_tokenizer(name)
    fit_padding(tokenizer, model)
    return model.requires_grad_(False), tokenizer


def _with_safe_defaults(model: PeftModel) -> PeftModel:
    """Change the defaults of two methods that transformers' trainer calls with none of our own."""
    # To learn whether the embeddings were resized, PEFT would ask the Hub at each checkpoint.
    model.save_pretrained = partial(model.save_pretrained, save_embedding_layers=False)
    # When a run resumes, PEFT would only warn of tensors that it could not place.
    model.load_adapter = partial(_reload_adapter, model)
    return model


def _reload_adapter(model: PeftModel, folder: str, adapter_name: str, **options: Any) -> object:
    with _loading_adapter(str(folder), model):
        return PeftModel.load_adapter(
            model, folder, adapter_name, strict_adapter_check="error", **options
        )


@contextmanager
def _loading_adapter(folder: str, model: PreTrainedModel) -> Iterator[None]:
    """Also report tensors that are missing, unexpected or of the wrong shape."""
    try:
        with loading(folder):
            yield
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{folder} does not fit {model.name_or_path}: {cause}") from None
