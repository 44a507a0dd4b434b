"""Bool masks, additive masks and their gradients."""

import itertools

import pytest
import torch
from support import (
    additive,
    assert_accurate,
    assert_same,
    assert_within_rule,
    named_results,
    operands,
    ours,
    patchy_mask,
    peak_bytes,
)

import cute_attn

SCORES = (2, 3, 300, 592)
BROADCASTS = [
    *itertools.product(*[(1, size) for size in SCORES]),
    SCORES[1:],
    SCORES[2:],
    SCORES[3:],
    (),
]


def inputs_of_scores(device):
    return operands(device, *SCORES[:3], 32, SCORES[3])


@pytest.mark.parametrize("shape", BROADCASTS, ids=str)
def test_bool_in_any_shape(device, shape):
    mask = patchy_mask((1, 1, *shape), device).view(shape)
    assert_accurate(inputs_of_scores(device), attn_mask=mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", BROADCASTS, ids=str)
def test_additive_in_any_shape(device, shape, dtype):
    inputs = inputs_of_scores(device)
    mask = additive(patchy_mask((1, 1, *shape), device).view(shape), dtype)
    mask += torch.randn_like(mask) * patchy_mask((1, 1, *shape), device).view(shape)
    # Without the LSE's gradient, a mask that is constant along the keys would get none.
    assert_accurate(inputs, attn_mask=mask.requires_grad_(), with_lse=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["transposed", "offset", "expanded", "every other"])
def test_strides(device, dtype, layout):
    visible = patchy_mask((1, 3, 300, 2 * 592), device)
    wide = (
        visible
        if dtype == torch.bool
        else additive(visible, dtype) + torch.rand_like(visible, dtype=dtype)
    )
    mask = {
        "transposed": wide[..., :592].mT.contiguous().mT.expand(SCORES),
        "offset": wide[..., 1:593],
        "expanded": wide[:, :1, :1, :592].expand(SCORES),
        "every other": wide[..., ::2],
    }[layout]
    assert_accurate(
        inputs_of_scores(device), attn_mask=mask.requires_grad_(dtype != torch.bool), is_causal=True
    )


@pytest.mark.parametrize("leading", [(2, 1, 1), (1, 3, 2), (3, 1), (2, 3, 1)], ids=str)
def test_several_batch_dims(device, leading):
    inputs = [torch.randn(2, 3, 2, 70, 16, device=device).half() for _ in range(3)]
    mask = torch.randn(*leading, 70, 70, device=device).half().requires_grad_()
    assert_accurate(inputs, attn_mask=mask, alibi_slopes=torch.rand(2, 3, 2, device=device) / 10)


@pytest.mark.parametrize("name", ["causal_upper_left", "causal_lower_right"])
def test_causal_bias(device, name):
    from torch.nn.attention import bias

    inputs = operands(device, 1, 2, 40, 32, 90)
    mask = torch.ones(40, 90, dtype=torch.bool, device=device).tril(50 * ("lower" in name))
    found = named_results(inputs, inputs[0], attn_mask=getattr(bias, name)(40, 90))
    align = "bottom_right" if "lower" in name else "top_left"
    assert_same(found, named_results(inputs, inputs[0], is_causal=True, causal_align=align))
    # The mask itself may run on other tiles, which round other weights.
    assert_within_rule(found, inputs, inputs[0], attn_mask=mask)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_empty_tiles_are_not_read(gpu, dtype):
    inputs = operands(gpu, 1, 2, 500, 64, 3000)
    visible = torch.arange(3000, device=gpu) >= 2000
    mask = visible if dtype == torch.bool else additive(visible, dtype)
    expected = ours(inputs, inputs[0], attn_mask=mask)
    inputs[1][:, :, :1500], inputs[2][:, :, :1500] = torch.nan, torch.nan
    assert_same(ours(inputs, inputs[0], attn_mask=mask), expected)
    nothing = torch.zeros_like(visible) if dtype == torch.bool else mask - torch.inf
    assert not any(x.any() for x in ours(inputs, inputs[0], attn_mask=nothing))


@pytest.mark.parametrize("shape", [(1, 1, 2048, 2048), (8, 1, 1, 2048)], ids=str)
def test_no_tensor_of_all_scores(gpu, shape):
    inputs = operands(gpu, 8, 8, 2048, 32)
    mask = torch.randn(shape, device=gpu).bfloat16().requires_grad_()
    assert peak_bytes(lambda: ours(inputs, inputs[0], attn_mask=mask)) < 8 * 8 * 2048 * 2048 // 2


def test_masks_are_not_expanded_over_batch_dims(gpu):
    inputs = [torch.randn(4, 8, 1, 1024, 16, device=gpu).half() for _ in range(3)]
    for mask in (torch.randn(4, 1, 1, 1024, 1024), torch.randn(8, 1, 1024, 1024)):
        mask = mask.to(gpu)
        assert peak_bytes(lambda mask=mask: cute_attn.sdpa(*inputs, mask)) < mask.nbytes // 2


@pytest.mark.parametrize("queries", [1, 5, 200])
@pytest.mark.parametrize("keys", [1500, 9000])
def test_a_key_mask_hides_nan(gpu, queries, keys):
    """In hidden keys, and in the values of tiles that are wholly hidden, at either end."""
    query, key, value = operands(gpu, 2, 8, queries, 128, keys, kv_heads=2)
    visible = torch.zeros(keys, dtype=torch.bool, device=gpu)
    visible[500:-500] = True
    expected = cute_attn.sdpa(query, key, value, visible, enable_gqa=True)
    key[:, :, ~visible] = value[:, :, :300] = value[:, :, -300:] = torch.nan
    assert cute_attn.sdpa(query, key, value, visible, enable_gqa=True).equal(expected)


@pytest.mark.parametrize("dim", [32, 64, 128, 512])
@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.bfloat16).min])
def test_a_sequence_of_nothing_but_padding(gpu, dim, fill):
    """The fill swamps its scores, and the backward must meet the forward's weights again."""
    inputs = operands(gpu, 3, 4, 100, dim)
    mask = torch.zeros(3, 1, 1, 100, dtype=torch.bfloat16, device=gpu)
    mask[1] = fill
    found = named_results(inputs, torch.ones_like(inputs[0]), attn_mask=mask)
    # Each query's weights sum to 1.
    assert (found["dV"].float().sum(2) / 100 - 1).abs().max() < 2**-7
    if fill < -1e4:
        torch.testing.assert_close(
            found["out"][1, :, 0], inputs[2][1].mean(1), atol=2**-9, rtol=0.01
        )
