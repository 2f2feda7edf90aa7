"""8-bit frozen weights: near to the exact model, and exactly that again on request."""

import copy
import sys

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from against_transformers import PROMPTS, adapted, gradient
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.engine.safety import tree_obstacle
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.engine.tree.kernels import int8
from guessgym_train.engine.tree.quantization import quantize, unquantized
from tiny import DEVICE, make_tiny_model

PAIRS = [(prompt, (9 + n, 30, 41 + n)) for n, prompt in enumerate(PROMPTS[:6])]


def quantized_and_exact(family="llama", adapter="everywhere", dtype=torch.float32, **sizes):
    model = adapted(family, adapter, torch.bfloat16, **sizes)
    exact = copy.deepcopy(model).float()
    quantize(model, dtype)
    return model, exact


def distances(model, exact, engine=TreeEngine):
    """Return the largest gap in log-probability, and the gradient's relative distance."""
    ours = engine(model, 1024).score(PAIRS).logprobs
    theirs = PlainEngine(exact, 1024).score(PAIRS).logprobs
    expected = gradient(exact, theirs)
    return (ours - theirs).abs().max(), (gradient(model, ours) - expected).norm() / expected.norm()


@pytest.mark.parametrize("engine", [TreeEngine, PlainEngine])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    ("family", "adapter"),
    [("llama", "everywhere"), ("qwen2", "with biases"), ("qwen3", "DoRA"), ("phi3", "everywhere")],
)
def test_it_is_near_the_exact_model(family, adapter, tied, engine):
    model, exact = quantized_and_exact(family, adapter, tie_word_embeddings=tied)
    assert tree_obstacle(model) is None and model.dtype == torch.float32
    gap, distance = distances(model, exact, engine)
    assert 1e-4 < gap < 0.1 and distance < 0.1


def test_it_is_near_the_exact_model_in_bf16():
    assert max(distances(*quantized_and_exact(dtype=torch.bfloat16))) < 0.1


def test_it_needs_no_c_kernels(plain_kernels):
    assert max(distances(*quantized_and_exact())) < 0.1


@pytest.mark.parametrize("engine", [TreeEngine, PlainEngine])
def test_the_exact_model_comes_back_for_a_while(engine):
    model, exact = quantized_and_exact()
    before = engine(model, 1024).logprobs(PAIRS)
    with unquantized(model):
        with unquantized(model):
            pass
        assert max(distances(model, exact, engine)) < 1e-4
    assert engine(model, 1024).logprobs(PAIRS) == before


def test_an_engine_of_the_8_bit_weights_gives_no_score_as_if_it_were_exact():
    model, _ = quantized_and_exact()
    engine = TreeEngine(model, 1024)
    engine.logprobs(PAIRS[:1])
    with unquantized(model), pytest.raises(RuntimeError, match="8-bit"):
        engine.logprobs(PAIRS)


def test_the_rotation_keeps_one_huge_number_from_drowning_its_row():
    torch.manual_seed(0)
    weight = torch.randn(70, 256)
    weight[:, 7] = 0
    rows = torch.randn(9, 256)
    rows[:, 7] = 100
    ours = torch.nn.functional.linear(rows, int8.QuantizedWeight(weight, requires_grad=False))
    unrotated_rows = (rows * 1.27).round() / 1.27
    exact = rows @ weight.T
    assert (ours - exact).norm() < 0.4 * (unrotated_rows @ weight.T - exact).norm()


@pytest.mark.skipif(sys.platform != "linux" or DEVICE != "cpu", reason="it reads Linux's maps")
def test_the_weights_stay_in_the_checkpoints_file(tmp_path):
    make_tiny_model().bfloat16().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto").requires_grad_(False)
    quantize(model, torch.float32)
    TreeEngine(model, 1024).logprobs(PAIRS)
    maps = psutil.Process().memory_maps(grouped=False)
    [mapped] = [each for each in maps if each.path.startswith(str(tmp_path))]
    start, end = (int(address, 16) for address in mapped.addr.split("-"))
    assert start <= model.model.layers[0].mlp.up_proj.weight.data_ptr() < end
