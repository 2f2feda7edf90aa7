"""The written-out layer, its caches and speculation: none may change what is computed."""

import itertools

import pytest
import torch

from against_transformers import ADAPTERS, PROMPTS, adapted, errors
from guessgym_train.engine import safety
from guessgym_train.engine.base import ReplySet, Sampling
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.engine.tree.kernels import packing
from guessgym_train.engine.tree.speculation import RecentReplies
from guessgym_train.models.loading import add_adapter
from tiny import DEVICE, FAMILIES, OTHER_FAMILIES, make_tiny_model


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "plain"])
@pytest.mark.slow
def test_gradients_equal_autograds_for_each_kind_of_weight(family, adapter, compiled, request):
    if not compiled:
        request.getfixturevalue("plain_kernels")
    assert max(errors(adapted(family, adapter, torch.bfloat16).float())) < 1e-4


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gpt2"])
def test_plain_attention_is_exact_with_a_window_and_with_a_long_start(family, plain_kernels):
    assert max(errors(adapted(family, "none").eval())) < 1e-4


@pytest.mark.parametrize("family", safety.FAMILIES)
@pytest.mark.slow
def test_every_family_that_is_known_to_be_safe_is(family):
    model = adapted(family, "none").eval()
    assert family in FAMILIES | OTHER_FAMILIES and safety.tree_obstacle(model, 99, False) is None
    assert max(errors(model)) < 1e-4


@pytest.mark.parametrize(
    "budget", [0, 12, 30, 110, 1024], ids=["off", "full", "narrow", "some wide", "all"]
)
def test_an_activation_cache_that_runs_out_of_room_changes_nothing(budget):
    assert max(errors(adapted(), budget)) < 1e-4


@pytest.mark.parametrize(("adapter", "trees"), [("everywhere", 1), ("DoRA", 4)])
def test_long_histories_share_one_tree_only_if_every_layer_is_looked_up(adapter, trees):
    model, passes = adapted(adapter=adapter), []

    def count(_, args, kwargs):
        passes.append(torch.is_grad_enabled() and "attention_plan" in kwargs)

    model.get_base_model().model.register_forward_pre_hook(count, with_kwargs=True)
    histories = [tuple(range(start, start + 60)) for start in range(20, 24)]
    assert max(errors(model, tree_budget=70, prompts=histories)) < 1e-4
    assert sum(passes) == 2 * trees - 1  # all but the last run again in the backward pass


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("adapter", ["none", "everywhere"])
@pytest.mark.parametrize("processor", ["native", "AMX", "emulated"])
@pytest.mark.slow
def test_bf16_stays_within_its_rounding(weights, adapter, processor, monkeypatch):
    monkeypatch.setattr(packing, "has_native_bf16", lambda device: processor != "emulated")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: processor == "AMX")
    monkeypatch.setattr(
        torch.backends.mkldnn, "is_available", torch.ops.mkldnn._is_mkldnn_bf16_supported
    )
    with torch.autocast(DEVICE, torch.bfloat16):
        assert max(errors(adapted("llama", adapter, weights))) < 0.05


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_model_is_exact_in_float32_however_its_weights_were_stored(stored):
    model = adapted(dtype=stored).float()
    assert max(errors(model)) < 1e-4


def test_the_kernels_do_not_depend_on_the_default_type():
    model = adapted(dtype=torch.bfloat16).float()
    torch.set_default_dtype(torch.bfloat16)
    try:
        ours = TreeEngine(model, 1024).score([(PROMPTS[0], (9, 10))]).logprobs
    finally:
        torch.set_default_dtype(torch.float32)
    assert ours.equal(TreeEngine(model, 1024).score([(PROMPTS[0], (9, 10))]).logprobs)


def test_long_replies_are_exact_with_every_weight_packed():
    assert max(errors(adapted(dtype=torch.bfloat16).float(), tree_budget=300, tokens=64)) < 1e-4


@pytest.mark.parametrize("among", [(), [ReplySet(itertools.product((7, 8), repeat=8))]])
def test_decoding_waits_for_the_device_once_a_pass_however_many_rows(among, plain_kernels):
    model, passes, waits = adapted(), [], []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))

    class Waits(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads = (
                "item",
                "tolist",
                "cpu",
                "nonzero",
                "__bool__",
                "__int__",
                "__index__",
                "__float__",
            )
            waits.extend([function] * (function.__name__ in reads))
            return function(*args, **kwargs or {})

    engine = TreeEngine(model, 1024)
    engine.sample([(3,)], Sampling(1))  # the weights are looked at once, at the start
    passes.clear()
    with Waits():
        replies = engine.sample(PROMPTS * 5, Sampling(8, (), 1.0, top_k=50), among * 60)
    assert len(set(replies)) > 20 and len(waits) == len(passes) == 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_frozen_weight_that_is_overwritten_is_seen(dtype):
    model = adapted(dtype=torch.bfloat16).to(dtype)
    TreeEngine(model, 1024).logprobs([((5,), (6,))])  # this makes the packed copies
    model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight.data.neg_()
    pair = (PROMPTS[0], (9, 10))
    plain = (
        model(input_ids=torch.tensor([(*pair[0], 9)], device=DEVICE))
        .logits[0, -2:]
        .float()
        .log_softmax(-1)
    )
    ours = TreeEngine(model, 1024).score([pair]).logprobs
    torch.testing.assert_close(ours, plain[[0, 1], [9, 10]], atol=0.05, rtol=0)


def test_cached_layers_serve_both_precisions_and_keep_their_oldest_prefixes():
    model = add_adapter(make_tiny_model(initializer_range=0.1), 4, 8, None, 1, None).to(DEVICE)
    computed, pairs = [], [(tuple(range(n, n + 40)), (9, 10)) for n in range(20, 40)]
    expected = TreeEngine(model, 4096).score(pairs).logprobs.view(-1, 2)
    engine = TreeEngine(model, 4096, frozen_cache_mb=0.1)
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: computed.append(1))
    for number, pair in [*enumerate(pairs), (0, pairs[0])]:
        computed.clear()
        with torch.autocast(DEVICE, enabled=bool(number % 2)):
            actual = engine.score([pair]).logprobs
        torch.testing.assert_close(actual, expected[number], atol=0.05, rtol=0)
    assert len(computed) == 1  # a second pass would be the cache's


def test_a_full_cache_keeps_what_was_sampled_until_the_update():
    model = add_adapter(make_tiny_model(initializer_range=0.1), 4, 8, None, 1, None).to(DEVICE)
    computed, engine = [], TreeEngine(model, 1024, frozen_cache_mb=0.1)
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: computed.append(1))
    for start in range(20, 40):
        engine.reset(1024)
        prompt = tuple(range(start, start + 40))
        [reply] = engine.sample([prompt], Sampling(3))
        computed.clear()
        engine.score([(prompt, reply)])
        assert len(computed) == 1


def test_drafts_from_recent_replies_save_passes_and_change_no_sample():
    model, passes, drafts = adapted(), [], RecentReplies()
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))

    def sample():
        passes.clear()
        torch.manual_seed(0)
        return TreeEngine(model, 1024, drafts).sample(PROMPTS, Sampling(8, (), 0.001)), len(passes)

    replies, undrafted = sample()
    for _ in range(3):
        drafts.learn(replies)
    again, drafted = sample()
    assert again == replies and drafted < undrafted
