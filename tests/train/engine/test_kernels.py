"""Each build of the C kernels that this processor can run, against the ones in PyTorch."""

import random

import pytest
import torch

from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.kernels import compiled, kernels_for, library, plain
from guessgym_train.engine.tree.kernels.panels import LowRank, Panels, outer
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.trie import PrefixTree

BUILDS = library.builds()
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(params=BUILDS)
def build(request, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: BUILDS[request.param])
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def results(kernels, name, arguments, exactly=False):
    arguments = [a.float() if exactly and torch.is_tensor(a) else a for a in arguments]
    found = getattr(kernels, name)(*arguments)
    return [each.float() for each in ([found] if torch.is_tensor(found) else found)]


def assert_same(name, *arguments):
    ours, expected = results(compiled, name, arguments), results(plain, name, arguments, True)
    rounding = 2e-5 if arguments[0].dtype == torch.float32 else 0.01
    torch.testing.assert_close(ours, expected, atol=rounding, rtol=rounding)


def assert_rounds_like_pytorch(name, *arguments):
    ours, theirs = (results(kernels, name, arguments) for kernels in (compiled, plain))
    for own, their, exact in zip(ours, theirs, results(plain, name, arguments, True), strict=True):
        assert (own - exact).norm() <= 1.5 * (their - exact).norm()


def test_the_kernels_were_built():
    assert "baseline" in BUILDS


def test_without_a_build_pytorch_does_the_work_and_says_so(monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    with pytest.warns(UserWarning, match="not built"):
        assert kernels_for(torch.ones(1)) is plain


@each_type
@pytest.mark.parametrize("width", [6, 64, 70])
def test_norm_gate_and_rotation(build, dtype, width):
    rows, gradient, onto = torch.randn(3, 37, width).to(dtype)
    inner, weight, angles = (
        30 * torch.randn(37, 2 * width),
        torch.randn(width),
        torch.randn(37, width),
    )
    assert_same("norm", rows, weight, 1e-5, dtype)
    assert_same("norm_back", rows, weight, 1e-5, gradient, onto)
    assert_same("norm_back", rows, weight, 1e-5, gradient, None)
    assert_same("gate", inner.to(dtype))
    assert_same("gate_back", inner.to(dtype), gradient)
    assert_same("rotate", (inner / 30).to(dtype), angles.cos(), angles.sin(), -1)


def grown(tree, rng, branches):
    for _ in range(branches):
        tree.add([0] * rng.randrange(40) + rng.choices(range(3), k=rng.randrange(1, 40)))
    return tree


@each_type
@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "window"),
    [
        (9, 3, 64, None),
        (4, 4, 8, 5),
        (40, 1, 6, None),
        (2, 1, 256, 30),
        (2, 2, 264, None),
        (14, 2, 128, None),
    ],
)
def test_attention_on_random_trees(build, dtype, heads, key_heads, width, window):
    rng, device = random.Random(0), torch.device("cpu")
    tree = grown(PrefixTree(), rng, 20)
    plans = [AttentionPlan(tree, None, device)]
    for branches in (1, 9):  # later passes, whose keys are mostly cached
        plans.append(AttentionPlan(grown(tree, rng, branches), NodeBuffers(), device))
    for _ in range(3):  # as in decoding, where few queries share a key
        tree.add([rng.randrange(3, 999)], plans[0].paths[rng.randrange(len(plans[0].paths))])
    plans.append(AttentionPlan(tree, NodeBuffers(), device))
    assert plans[-1].ranks.share_few_keys and not plans[0].ranks.share_few_keys
    for plan in plans if width <= 256 or dtype == torch.float32 else ():
        queries, gradient = torch.randn(2, len(plan.paths), heads * width).to(dtype)
        given = queries, torch.randn(plan.total, key_heads, 2 * width).to(dtype), plan, width**-0.5
        check = assert_same
        if dtype == torch.bfloat16 and library.load().has_pairs:
            check = assert_rounds_like_pytorch  # which also multiplies softmax weights in bf16
        check("attend", *given, window)
        check("attend_back", *given, window, gradient)


@each_type
@pytest.mark.parametrize("rows", [0, 1, 7, 32, 400])
@pytest.mark.parametrize(("depth", "columns", "rank"), [(64, 96, 0), (50, 6, 3), (1536, 70, 48)])
def test_matmul_with_a_low_rank_update(build, dtype, rows, depth, columns, rank):
    if dtype == torch.bfloat16 and not library.load().has_pairs:
        pytest.skip("this build leaves bf16 to oneDNN")
    weights = torch.randn(depth, columns).bfloat16().float() / 32
    down, up = (torch.randn(*shape).to(dtype) / 32 for shape in [(depth, rank), (rank, columns)])
    cases = [(panels := Panels(weights, dtype), weights, down, up)]
    cases += [(panels.transposed, weights.T, up.T, down.T)] if panels.paired else []
    for panels, weights, down, up in cases:
        given, onto = torch.randn(rows, len(weights)).to(dtype), torch.randn(rows, up.shape[1])
        ours, between = torch.empty_like(onto), torch.empty(rows, rank)
        panels.times(given, LowRank.of(down, up) if rank else None, onto, ours, between)
        torch.testing.assert_close(between, given.float() @ down.float(), atol=2e-5, rtol=0)
        expected = onto + given.float() @ weights + between.to(dtype).float() @ up.float()
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)


@pytest.mark.skipif("avx512_bf16" not in BUILDS, reason="only that build multiplies pairs")
@pytest.mark.parametrize(("rows", "rank", "columns"), [(1, 1, 6), (64, 16, 128), (201, 44, 300)])
def test_a_lora_weights_gradient(rows, rank, columns):
    torch.manual_seed(0)
    narrow, wide = torch.randn(rows, rank + columns).bfloat16().split([rank, columns], dim=1)
    expected = narrow.float().T @ wide.float()
    torch.testing.assert_close(outer(narrow, wide), expected, atol=1e-4, rtol=0)


@each_type
@pytest.mark.parametrize("width", [1, 5, 1000])
def test_drawing_and_odds(build, dtype, width):
    logits = (3 * torch.randn(9, width)).to(dtype)
    logits[:, 1::3] = -torch.inf
    points = torch.cat([1 - torch.rand(9, 200), torch.tensor([[1.0, 2**-24]] * 9)], dim=1)
    ours, expected = (each.draw(logits, 0.7, points) for each in (compiled, plain))
    assert logits.gather(1, ours).isfinite().all()
    assert (ours == expected)[:, :200].float().mean() > 0.998  # but for rounding at an edge
    copies = logits.clone(), logits.clone()
    torch.testing.assert_close(compiled.odds(copies[0], 0.7), plain.odds(copies[1], 0.7))
    torch.testing.assert_close(*copies)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_logits_that_are_no_numbers_draw_no_token(build, fault):
    logits = torch.randn(1, 600).index_fill(1, torch.tensor([300]), fault)
    assert [k.draw(logits, 1.0, torch.ones(1, 1) / 2).item() for k in (compiled, plain)] == [
        600
    ] * 2
