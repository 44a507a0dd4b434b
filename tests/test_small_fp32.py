"""fp32 calls that are short or small, or have a tiny head dim: fp64 products throughout."""

import itertools

import pytest
import torch
from support import (
    additive,
    assert_accurate,
    assert_within_rule,
    has_fast_fp64,
    named_results,
    operands,
    ours,
    patchy_mask,
)

import cute_attn
from cute_attn import library

pytestmark = pytest.mark.gpu


def floats(*sizes, **keywords):
    return operands("cuda", *sizes, dtype=torch.float32, **keywords)


@pytest.fixture
def in_fp64():
    if not has_fast_fp64():
        pytest.skip("this card takes fp64 products only where it must")
    with library.restricted("fp64"):
        yield


def assert_splits_keys(inputs, **options):
    plan = cute_attn.explain(*inputs, **options).forward
    assert "fp64_forward" in plan.kernel and plan.splits > 1


@pytest.mark.parametrize("dim", [40, 128, 300])
@pytest.mark.parametrize("queries", [1, 8, 9, 16])
def test_few_queries(queries, dim):
    inputs = floats(2, 24, queries, dim, 3000, kv_heads=8)
    options = {"enable_gqa": True, "is_causal": True, "causal_align": "bottom_right"}
    assert_splits_keys(inputs, **options)
    assert_accurate(inputs, with_lse=True, **options)
    for shape in [(2, 1, 1, 3000), (24, queries, 3000)]:
        mask = patchy_mask(shape, "cuda")
        assert_accurate(inputs, attn_mask=mask, **options)
        assert_accurate(inputs, attn_mask=additive(mask, torch.float32), **options)


@pytest.mark.parametrize("dim", [40, 200])
@pytest.mark.parametrize("lengths", [(1000, 13), (3, 5000)], ids=str)
def test_a_block_divides_a_long_walk_of_the_backward(lengths, dim):
    inputs = floats(2, 6, lengths[0], dim, lengths[1], kv_heads=2)
    plan = cute_attn.explain(*(x.detach().requires_grad_() for x in inputs), enable_gqa=True)
    assert "fp64_backward_joint" in plan.backward.kernel
    assert_accurate(inputs, enable_gqa=True)
    mask = patchy_mask((6, *lengths), "cuda")
    assert_accurate(inputs, attn_mask=mask, dropout_p=0.1, enable_gqa=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"deterministic": True}, {"is_causal": True, "causal_align": "bottom_right"}],
    ids=str,
)
@pytest.mark.parametrize("dims", [(40, 24), (192, 128), (72, 256)], ids=str)
def test_several_blocks_divide_the_queries_of_few_keys(dims, options):
    inputs = floats(2, 14, 1000, dims[0], 13, dims[1], kv_heads=2)
    options = options | {"enable_gqa": True}
    plan = cute_attn.explain(*(x.detach().requires_grad_() for x in inputs), **options).backward
    assert "fp64_backward_joint" in plan.kernel and plan.splits > 1
    first = assert_accurate(inputs, grad_out := torch.randn(2, 14, 1000, dims[1]).cuda(), **options)
    if "deterministic" in options:
        assert all(map(torch.equal, first, ours(inputs, grad_out, **options)))


def test_tiles_lower_than_the_cells_of_a_mask():
    inputs = floats(2, 4, 500, 8, 900)
    rows = torch.arange(500, device="cuda")[:, None]
    mask = torch.arange(900, device="cuda") // 64 % 3 == rows // 16 % 3
    assert_accurate(inputs, attn_mask=mask | (rows < 48))


@pytest.mark.parametrize("lengths", [(16, 16), (5, 200), (200, 5)], ids=str)
def test_more_heads_than_the_card_has_warps(gpu, lengths):
    assert_accurate(floats(150, 16, lengths[0], 32, lengths[1], kv_heads=8), enable_gqa=True)


def test_maximum_keeps_rising():
    """Keys are walked last to first."""
    query, key, _ = inputs = floats(64, 32, 2, 64, 500)
    query[..., 0], key[..., 0] = 8, torch.linspace(60, -60, 500)
    assert_accurate(inputs, with_lse=True)


def test_splits_of_unlike_magnitude():
    inputs = floats(1, 32, 4, 64, 4000)
    mask = torch.zeros(4, 4000, device="cuda")
    mask[0], mask[1, 1000:], mask[2] = torch.finfo(mask.dtype).min, -400, -torch.inf
    assert_splits_keys(inputs, attn_mask=mask)
    out = assert_accurate(inputs, attn_mask=mask)[0]
    torch.testing.assert_close(out[:, :, 0], inputs[2].mean(2))
    assert not out[:, :, 2].any()


@pytest.mark.parametrize("gain", [2.0**90, 2.0**-90])
def test_far_from_one(gain):
    query, key, value = inputs = floats(2, 16, 3, 64, 2000)
    out = named_results([query * gain, key / gain, value * gain], None)["out"]
    assert_within_rule({"out": out / gain}, inputs, None)


@pytest.mark.parametrize("dims", [(24, 64), (64, 8), (128, 128), (136, 40)], ids=str)
def test_every_length_of_a_last_tile(in_fp64, dims):
    for length in range(17, 66):
        inputs = floats(16, 16, length, dims[0], 82 - length, dims[1], kv_heads=8)
        assert_accurate(inputs, enable_gqa=True, is_causal=length % 2 == 0)


@pytest.mark.parametrize("shape", [*itertools.product((1, 8), (1, 6), (1, 75), (1, 150))], ids=str)
def test_mask_gradient(in_fp64, shape):
    mask = additive(torch.rand(shape, device="cuda") < 0.9, torch.float32)
    mask = (mask + torch.randn_like(mask)).requires_grad_()
    inputs = floats(8, 6, 75, 32, 150, kv_heads=3)
    assert_accurate(inputs, attn_mask=mask, softcap=2.0, with_lse=True, enable_gqa=True)


@pytest.mark.parametrize("band", [{"window": (20, 7)}, {"is_causal": True}], ids=str)
@pytest.mark.parametrize("lengths", [(150, 70), (70, 150)], ids=str)
def test_rows_that_meet_nothing(in_fp64, lengths, band):
    inputs = floats(8, 8, lengths[0], 64, lengths[1])
    for align in ("top_left", "bottom_right"):
        assert_accurate(inputs, causal_align=align, **band)


@pytest.mark.parametrize("dim", [264, 1024])
def test_inference_with_wide_heads(in_fp64, dim):
    inputs = floats(4, 8, 50, dim, 70)
    found = {"out": cute_attn.sdpa(*inputs, is_causal=True)}
    assert_within_rule(found, inputs, None, is_causal=True)


def test_backward_is_reproducible(in_fp64):
    inputs = floats(16, 16, 100, 64, kv_heads=4)
    options = {"attn_mask": torch.randn(100, 100, device="cuda", requires_grad=True)}
    first, second = (ours(inputs, inputs[0], enable_gqa=True, **options) for _ in range(2))
    assert len(first) == 5 and all(map(torch.equal, first, second))


@pytest.mark.hopper
def test_inference_need_not_suit_a_backward():
    """The sizes are those at which Hopper's plans differ."""
    inputs = floats(8, 8, 32, 64, 4096)
    assert "fp64" in cute_attn.explain(*inputs).forward.kernel
    assert_within_rule({"out": cute_attn.sdpa(*inputs)}, inputs, None)
    plan = cute_attn.explain(*(x.requires_grad_() for x in inputs))
    assert "fp64" not in plan.forward.kernel + plan.backward.kernel
