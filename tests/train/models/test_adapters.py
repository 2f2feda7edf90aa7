"""Adding an adapter to any family of model, and refusing one that is damaged or misplaced."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from guessgym import InputError
from guessgym_train.models import loading
from tiny import make_tiny_model, save_tiny_model

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
GRANITE = {"shared_intermediate_size": 16, "position_embedding_type": "rope", **MAMBA}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = [
    ("granitemoehybrid", {**GRANITE, "layer_types": ["attention"] * 3, "num_local_experts": 0}),
    ("granitemoehybrid", {**GRANITE, **EXPERTS, "layer_types": ["mamba", "attention", "mamba"]}),
    ("granitemoe", EXPERTS),
    ("mixtral", {}),
    ("qwen2_moe", {}),
    ("qwen3_moe", {}),
    ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    ("jamba", {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1}),
    ("falcon_h1", {**MAMBA, "mamba_d_ssm": 64}),
    (
        "nemotron_h",
        {
            "layers_block_type": ["mamba", "attention", "moe"],
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "ssm_state_size": 4,
            "n_groups": 1,
            "chunk_size": 4,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 16,
        },
    ),
    ("mamba2", {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4}),
    ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}),
    ("gpt2", {}),
]
TOKENS = torch.tensor([[5, 6, 7, 8, 9]])


@pytest.mark.parametrize(("family", "shape"), FAMILIES, ids=[family for family, _ in FAMILIES])
def test_the_default_adapter_trains_matrices_and_no_router(family, shape, tmp_path):
    model = loading.add_adapter(make_tiny_model(family, **shape), 4, 4, None, 2, None)
    model(TOKENS, use_cache=False).logits.square().sum().backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert all(weight.ndim == 2 and weight.grad is not None for weight in trained.values())
    assert not [name for name in trained if "gate." in name or "router" in name]
    assert not [name for name in trained if ".0." in name]
    with torch.no_grad():
        for weight in trained.values():
            weight.add_(0.1)
    model.save_pretrained(tmp_path)
    again = loading.load_adapter(make_tiny_model(family, **shape), str(tmp_path))
    torch.testing.assert_close(
        again(TOKENS, use_cache=False).logits, model.eval()(TOKENS, use_cache=False).logits
    )


@pytest.fixture
def adapter(tmp_path):
    """The model with a new adapter, which is saved in tmp_path/adapter."""
    base = loading.load_model(save_tiny_model(tmp_path / "base"), torch.float32)
    model = loading.add_adapter(base, 4, 4, None, 2, None)
    model.save_pretrained(tmp_path / "adapter")
    return model


DAMAGES = {
    "renamed": lambda tensors: {f"old.{name}": tensor for name, tensor in tensors.items()},
    "missing": lambda tensors: dict(list(tensors.items())[1:]),
    "unexpected": lambda tensors: tensors | {"extra.lora_A.weight": torch.zeros(4, 4)},
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_adapter_with_other_tensors_is_refused_in_use_and_on_resuming(damage, adapter, tmp_path):
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file(DAMAGES[damage](load_file(file)), file)
    with pytest.raises(InputError, match="does not fit"):
        loading.load_for_inference(str(file.parent), torch.float32)
    with pytest.raises(InputError, match="does not fit"):
        adapter.load_adapter(str(file.parent), "default", is_trainable=True)


def test_a_model_that_lacks_weights_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(DAMAGES["missing"](load_file(file)), file)
    with pytest.raises(InputError, match="lacks the weights"):
        loading.load_model(folder, torch.float32)


def test_a_fingerprint_is_the_same_in_any_dtype_and_with_an_adapter(adapter, tmp_path):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        base = loading.load_model(str(tmp_path / "base"), dtype)
        assert loading.fingerprint_of(base) == loading.fingerprint_of(adapter)


@pytest.mark.parametrize("change", [lambda w: w * 2, lambda w: w + torch.randn_like(w) / 100])
def test_an_adapter_is_refused_on_other_base_weights(change, adapter, tmp_path):
    arguments = str(tmp_path / "adapter"), torch.float32
    fingerprint = loading.fingerprint_of(adapter)
    loading.load_for_inference(*arguments, base_fingerprint=fingerprint)
    other = make_tiny_model()
    other.load_state_dict({name: change(weight) for name, weight in other.state_dict().items()})
    other.save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match="trained on other weights"):
        loading.load_for_inference(*arguments, base_fingerprint=fingerprint)
