"""Tiny random models with a real tokenizer."""

import copy
import os
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)

from samples import beer_rows

DEVICE = os.environ.get("GUESSGYM_TEST_DEVICE", "cpu")  # of the tests that `make test-gpu` runs
_ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
FAMILIES = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "gpt2")},
    "gemma": {"tie_word_embeddings": False},  # or it would only repeat its last token
    "mistral": {"sliding_window": 9},
    "phi3": {"sliding_window": 9},
    "gemma2": {**_ALTERNATING, "attn_logit_softcapping": 0.5},
    "gemma3_text": _ALTERNATING,
    "granitemoehybrid": {  # Granite 4.0 dense
        "layer_types": ["full_attention"] * 3,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 48,
        "position_embedding_type": "rope",
        "mamba_n_heads": 8,
        "embedding_multiplier": 2.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 420,
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
OTHER_FAMILIES = {  # each gets fewer tests
    **{name: {} for name in ("glm4", "olmo2", "olmo3", "phi", "smollm3", "gpt_neox")},
    "cohere": {"tie_word_embeddings": False},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.3, "residual_multiplier": 0.5},
    "ministral": _ALTERNATING,
    "mixtral": {"num_local_experts": 4, "sliding_window": 9},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_moe": _EXPERTS,
    "starcoder2": {"sliding_window": 9},
}
_TEMPLATE = "{% for m in messages %}{{ m['content'] }}{% endfor %}"
_TEMPLATE += "{{ '=' if add_generation_prompt else '<end>' }}"
_SEEING_TEMPLATE = _TEMPLATE.replace(
    "{{ m['content'] }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}",
)


@cache
def tiny_tokenizer():
    texts = [f"<guess>{row['brand']}</guess> {row['description']}" for row in beer_rows()]
    texts += ["Name the Czech beer brand from a description of its bottle. <answer></answer>"] * 9
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=["<pad>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=_TEMPLATE
    )


def make_tiny_model(family="llama", **overrides):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {
        "vocab_size": len(tiny_tokenizer()),
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": None,
    }
    settings = {**sizes, **tokens, "max_position_embeddings": 512, "initializer_range": 0.25}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(
            family, **settings | (FAMILIES | OTHER_FAMILIES).get(family, {}) | overrides
        )
    ).eval()


def save_tiny_model(folder, family="llama", **overrides):
    make_tiny_model(family, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def save_tiny_seeing_model(folder):
    """Of SmolVLM's architecture, with four tokens to a photo."""
    tokenizer = copy.deepcopy(tiny_tokenizer())
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 32}
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<global-img>"]})
    processor = Idefics3Processor(images, tokenizer, 4, _SEEING_TEMPLATE)
    text = make_tiny_model(hidden_size=96, initializer_range=0.1, vocab_size=len(tokenizer)).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 8}
    config = Idefics3Config(
        text_config=text.to_dict(),
        vision_config={**vision, "image_size": 32, "num_attention_heads": 2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
