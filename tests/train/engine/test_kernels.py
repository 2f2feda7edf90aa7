"""Each build of the C kernels that this processor can run, against the ones in PyTorch."""

import random

import pytest
import torch

from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.kernels import compiled, kernels_for, library, matmul, plain
from guessgym_train.engine.tree.kernels.low_rank import LowRank
from guessgym_train.engine.tree.kernels.panels import FloatPanels, PairedPanels
from guessgym_train.engine.tree.kernels.spans import Spans, _attend_with_log_sums
from guessgym_train.engine.tree.kernels.weights import Unpacked
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.trie import PrefixTree

BUILDS = library.builds()
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(params=BUILDS)
def build(request, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: BUILDS[request.param])
    monkeypatch.setattr(matmul, "_ON_AMD", True)  # so that our matmul takes any number of rows
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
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


def test_a_build_of_another_version_is_not_used(monkeypatch):
    monkeypatch.setattr(library, "_INTERFACE", "interface_0")
    assert not library.builds()


@each_type
@pytest.mark.parametrize("width", [6, 64, 70])
def test_norm_gate_and_rotation(build, dtype, width):
    rows, gradient, onto = torch.randn(3, 37, width).to(dtype)
    inner = 30 * torch.randn(37, 2 * width)
    weight = torch.randn(width)
    angles = torch.randn(37, width)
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
@pytest.mark.slow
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


def below_a_long_prefix():
    """Return a tree of 12 replies to prompts that share 300 tokens, and the replies' paths."""
    rng, tree = random.Random(0), PrefixTree()
    prompts = [[0] * 300 + rng.choices(range(999), k=9) for _ in range(3)]
    return tree, [tree.add(p + rng.choices(range(999), k=7)) for p in prompts for _ in range(4)]


@each_type
@pytest.mark.parametrize("window", [None, 200])
def test_attention_over_a_long_shared_prefix(build, dtype, window):
    plan = AttentionPlan(below_a_long_prefix()[0], None, torch.device("cpu"))
    queries, gradient = torch.randn(2, plan.total, 4 * 16).to(dtype)
    given = queries, torch.randn(plan.total, 2, 2 * 16).to(dtype), plan, 0.25, window
    check = assert_same
    if dtype == torch.bfloat16 and library.load().has_pairs:
        check = assert_rounds_like_pytorch
    check("attend_back", *given, gradient)


@each_type
@pytest.mark.parametrize("window", [None, 5, 200])
def test_decoding_in_spans_is_right_and_copies_no_keys(dtype, window):
    tree, replies = below_a_long_prefix()
    tree.take_pending()
    paths = [tree.add([1], reply) for reply in replies]
    torch.manual_seed(0)
    queries = torch.randn(len(paths), 6, 16).to(dtype)
    pairs = torch.randn(len(tree), 2, 2 * 16).to(dtype)
    readers = []

    class Reads(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            memories = [a.untyped_storage().data_ptr() for a in args if torch.is_tensor(a)]
            if pairs.data_ptr() in memories and not operation.is_view:
                readers.append(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    with Reads():
        ours = Spans(paths, len(tree), torch.device("cpu")).attend(queries, pairs, 0.25, window)
    assert readers == ["_scaled_dot_product_flash_attention_for_cpu"]
    for query, path, result in zip(queries.float(), paths, ours, strict=True):
        seen = pairs[path[-(window or 0) :].tolist()].float().repeat_interleave(3, dim=1)
        keys, values = seen.chunk(2, dim=2)
        weights = (0.25 * (query * keys).sum(dim=2, keepdim=True)).softmax(dim=0)
        rounding = 1e-5 if dtype == torch.float32 else 0.02
        torch.testing.assert_close(result.float(), (weights * values).sum(0), atol=rounding, rtol=0)


def test_a_gpu_decodes_in_spans_unless_the_queries_are_many():
    tree, replies = below_a_long_prefix()
    assert Spans.pay_off(replies, len(tree), torch.device("cuda"))
    assert not Spans.pay_off(tree.pending, len(tree), torch.device("cuda"))
    assert not Spans.pay_off(replies, len(tree), torch.device("mps"))


def test_the_call_of_cudas_attention_has_the_right_shapes():
    queries, keys = (torch.empty(3, 2, count, 16, device="meta") for count in (36, 130))
    mask = torch.empty(3, 2, 36, 130, device="meta")
    outputs, log_sums = _attend_with_log_sums(queries, keys, keys, mask, 0.25)
    assert outputs.shape == (3, 2, 36, 16) and log_sums.shape == (3, 2, 36)


@each_type
@pytest.mark.parametrize("rows", [0, 1, 7, 32, 400])
@pytest.mark.parametrize(("depth", "columns", "rank"), [(64, 96, 0), (50, 6, 3), (1536, 70, 48)])
def test_matmul_with_a_low_rank_update(build, dtype, rows, depth, columns, rank):
    if dtype == torch.bfloat16 and not library.load().has_pairs:
        pytest.skip("this build leaves bf16 to oneDNN")
    matrix = torch.randn(depth, columns).bfloat16().float() / 32
    down, up = (torch.randn(*shape).to(dtype) / 32 for shape in [(depth, rank), (rank, columns)])
    update = LowRank(down, up)
    panels = FloatPanels(Unpacked([matrix.T])) if dtype == torch.float32 else PairedPanels(matrix.T)
    cases = [(panels, matrix, update), (panels.transposed, matrix.T, update.transposed)]
    for panels, matrix, update in cases:
        given, onto = torch.randn(rows, len(matrix)).to(dtype), torch.randn(rows, panels.columns)
        between = torch.empty(rows, rank)
        ours = panels.times(given, update if rank else None, onto, between=between)
        torch.testing.assert_close(between, given.float() @ update.down.float(), atol=2e-5, rtol=0)
        expected = onto + given.float() @ matrix + between.to(dtype).float() @ update.up.float()
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)
        if rank:
            torch.testing.assert_close(update.narrowed(given), between.to(dtype))


@each_type
@pytest.mark.parametrize(("rows", "rank", "columns"), [(1, 1, 6), (64, 16, 128), (201, 44, 300)])
def test_a_lora_weights_gradient(build, dtype, rows, rank, columns):
    if dtype == torch.bfloat16 and not library.load().has_pairs:
        pytest.skip("this build leaves bf16 to oneDNN")
    narrow, wide = torch.randn(rows, rank + columns).to(dtype).split([rank, columns], dim=1)
    expected = narrow.float().T @ wide.float()
    torch.testing.assert_close(matmul.outer(narrow, wide), expected, atol=1e-4, rtol=0)


@each_type
@pytest.mark.parametrize("width", [6, 64, 200])
@pytest.mark.parametrize("has_factors", [False, True])
def test_rounding_to_int8(build, dtype, width, has_factors):
    rows = torch.randn(9, width).to(dtype)
    rows[0] = 0
    factors = 1 + torch.rand(1, width + -width % 64) if has_factors else None
    integers, scales = compiled.quantize(rows, factors)
    expected_integers, expected_scales = plain.quantize(rows, factors)
    torch.testing.assert_close(scales, expected_scales)
    assert (integers == expected_integers).float().mean() > 0.99  # but for rounding at an edge
    restored = plain.hadamard(integers * scales / (factors if has_factors else 1))[:, :width]
    assert (restored - rows).norm() < 0.015 * rows.float().norm()


@pytest.mark.parametrize("vnni", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 64, 6), (7, 64, 70), (259, 832, 500)])
def test_int8_matmul(build, monkeypatch, vnni, transposed, rows, depth, columns):
    monkeypatch.setattr(library.load(), "has_vnni", vnni and library.load().has_vnni)
    padded = columns + -columns % 64
    given = torch.randint(-127, 128, (rows, depth), dtype=torch.int8)
    weights = torch.randint(-127, 128, (depth, padded), dtype=torch.int8)
    given[:1] = weights[:, 0] = -127  # the largest sum there is
    if not transposed:
        weights = weights.T.contiguous().T
    operands = given, torch.rand(rows, 1) / 1e5, weights, torch.rand(1, padded)
    onto, ours, expected = torch.randn(3, rows, columns)
    compiled.multiply_int8(*operands, onto, ours)
    plain.multiply_int8(*operands, onto, expected)
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_rounding_to_int8_hides_no_fault(build, fault):
    rows = torch.randn(2, 200)
    rows[1, 150] = fault
    assert compiled.quantize(rows, None)[1].isfinite().flatten().tolist() == [True, False]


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
    for kernels in (compiled, plain):
        assert kernels.draw(logits, 1.0, torch.ones(1, 1) / 2).item() == 600
