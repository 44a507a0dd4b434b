"""fp32 with at most 16 queries or keys, or a tiny head dim: fp64 products throughout."""

import pytest
import torch
from support import (
    additive,
    assert_accurate,
    assert_within_rule,
    named_results,
    operands,
    patchy_mask,
)

import cute_attn

pytestmark = pytest.mark.gpu


def floats(*sizes, **keywords):
    return operands("cuda", *sizes, dtype=torch.float32, **keywords)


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
