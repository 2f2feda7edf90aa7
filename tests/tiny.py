"""Tiny random models with a real tokenizer."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from samples import beer_rows

FAMILIES = ["llama", "qwen2", "qwen3", "gemma", "gpt2"]
_TEMPLATE = "{% for m in messages %}{{ m['content'] }}{% endfor %}"
_TEMPLATE += "{{ '=' if add_generation_prompt else '<end>' }}"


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
        AutoConfig.for_model(family, **settings | overrides)
    ).eval()


def save_tiny_model(folder, family="llama", **overrides):
    make_tiny_model(family, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
