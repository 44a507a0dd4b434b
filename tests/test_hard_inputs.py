"""Legitimate inputs that tend to break attention kernels."""

import pytest
import torch
from support import additive, assert_accurate, assert_same, operands, ours

import cute_attn
from cute_attn import accuracy


def assert_near_float64(inputs, **options):
    """For inputs on which unfused 16-bit attention is too wrong to set a bound."""
    grad_out = torch.randn_like(accuracy.unfused(*inputs, **options))
    found = ours(inputs, grad_out, **options)
    exact = [
        *accuracy.results(accuracy.unfused, inputs, grad_out, torch.float64, **options).values()
    ]
    # dQ's first column multiplies the rounding of dS by the huge keys: it can only be finite.
    assert found[1].isfinite().all()
    found[1], exact[1] = found[1][..., 1:], exact[1][..., 1:]
    bound = 2 * torch.finfo(inputs[0].dtype).eps
    for result, truth in zip(found, exact, strict=True):
        assert (result - truth).abs().max() <= bound * truth.abs().max()


@pytest.mark.parametrize("lengths", [(704, 704), (1, 128), (88, 449)])
@pytest.mark.parametrize("depth", [-960, -20000, 20000])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dim_v", [64, 320])
def test_logits_far_from_zero(device, lengths, depth, is_causal, dim_v):
    query, key, value = operands(device, 1, 2, lengths[0], 64, lengths[1], dim_v)
    query[..., 0], key[..., 0] = 1, depth
    assert_near_float64([query, key, value], is_causal=is_causal, causal_align="bottom_right")


@pytest.mark.parametrize("lengths", [(704, 704), (1, 128)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_sunk_logits_under_a_mask(device, lengths, dtype):
    query, key, value = operands(device, 1, 2, lengths[0], 64, lengths[1])
    query[..., 0], key[..., 0] = 1, -960
    mask = torch.rand(lengths, device=device) < 0.7
    assert_near_float64(
        [query, key, value], attn_mask=mask if dtype == torch.bool else additive(mask, dtype)
    )


def test_sunk_logits_bottom_right(device):
    query, key, value = operands(device, 1, 14, 88, 64, 448, kv_heads=2)
    query[..., 0], key[..., 0] = 1, -20000
    assert_near_float64(
        [query, key, value], is_causal=True, causal_align="bottom_right", enable_gqa=True
    )


@pytest.mark.parametrize("dim", [64, 320])
def test_rows_with_no_key(device, dim):
    mask = torch.rand(2, 4, 200, 200, device=device) < 0.5
    mask[:, :, 150:] = False
    out, lse, grad_q, *_ = assert_accurate(
        operands(device, 2, 4, 200, dim), attn_mask=mask, with_lse=True
    )
    assert not out[:, :, 150:].any() and not grad_q[:, :, 150:].any()
    assert (lse[:, :, 150:] == -torch.inf).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("length", [96, 400])
@pytest.mark.parametrize("dim", [64, 320])
def test_rows_of_finfo_min(device, dtype, length, dim):
    inputs = operands(device, 1, 2, length, dim)
    mask = torch.zeros(length, length, dtype=dtype, device=device)
    mask[[0, 7, 40, 41, 95]] = torch.finfo(dtype).min
    mask[:, 80:90] = torch.finfo(dtype).min
    out = assert_accurate(inputs, attn_mask=mask.requires_grad_())[0]
    torch.testing.assert_close(out[:, :, 7], inputs[2].mean(2), atol=1e-3, rtol=2**-7)


def test_masked_prefix(device):
    document = torch.arange(700, device=device) // 300
    mask = additive(document[:, None] == document, torch.float16)
    assert_accurate(operands(device, 1, 2, 700, 64, dtype=torch.float16), attn_mask=mask)


def test_fp32_mask_is_read_as_fp32(device):
    # In fp16 these would round to multiples of 1.
    mask = 2000 + torch.randn(2, 4, 32, 32, device=device)
    assert_accurate(operands(device, 2, 4, 32, 16, dtype=torch.float16), attn_mask=mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_only_the_mask_needs_a_gradient(device, dtype):
    inputs = operands(device, 2, 2, 64, 16, dtype=dtype)
    mask = torch.randn(1, 2, 64, 64, device=device, requires_grad=True)
    expected = assert_accurate(inputs, inputs[0], attn_mask=mask)[-1]
    cute_attn.sdpa(*inputs, mask).backward(inputs[0])
    assert mask.grad.equal(expected)


def test_mask_offsets_past_2_32(gpu):
    needs_gib(12)
    inputs = operands(gpu, 1, 1, 65600, 64)
    mask = torch.ones(65600, 65600, dtype=torch.bool, device=gpu).tril_()
    found, expected = (
        ours(inputs, inputs[0], attn_mask=mask),
        ours(inputs, inputs[0], is_causal=True),
    )
    del mask
    torch.cuda.empty_cache()
    # The two run different tiles, so they round different weights.
    for result, other in zip(found, expected, strict=True):
        assert (
            (result - other).float().norm(dim=-1) <= 2**-6 * other.float().norm(dim=-1) + 2**-10
        ).all()


def test_loss_on_the_lse(device):
    inputs = [x.requires_grad_() for x in operands(device, 2, 2, 130, 64)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    cute_attn.sdpa(*inputs, return_lse=True)[1].mean().backward()
    (exact[0] @ exact[1].mT / 8).logsumexp(-1).mean().backward()
    for found, truth in zip(inputs[:2], exact[:2], strict=True):
        assert (found.grad - truth.grad).abs().max() < 2**-7 * truth.grad.abs().max()
    assert not inputs[2].grad.any()


def test_logits_below_any_sentinel(device):
    query, key, value = operands(device, 1, 2, 704, 64)
    # Small integers keep the products exact in fp32, even beside 2^21.
    query, key = query.round(), key.round()
    query[..., 0], key[..., 0] = 1, -(2**21)
    assert_near_float64([query, key, value])


@pytest.mark.parametrize("scale", [None, 0.1])
@pytest.mark.parametrize("dim", [64, 512])
def test_huge_equal_logits(device, scale, dim):
    huge = torch.full((1, 1, 3, dim), 133120, dtype=torch.bfloat16, device=device)
    out, grad_q, grad_k, grad_v = ours([huge] * 3, torch.ones_like(huge), scale=scale)
    assert out.equal(huge)
    torch.testing.assert_close(grad_v, torch.ones_like(huge))
    assert not grad_q.any() and not grad_k.any()


def test_one_key(device):
    inputs = operands(device, 1, 1, 1, 16, dtype=torch.float16)
    out, grad_q, grad_k, _ = assert_accurate(inputs)
    assert out.equal(inputs[2])
    assert grad_q.abs().max() < 1e-6 and grad_k.abs().max() < 1e-6


@pytest.mark.parametrize("scale", [-0.5, 0.0])
@pytest.mark.parametrize("length", [65, 400])
def test_scale_is_not_positive(device, scale, length):
    assert_accurate(operands(device, 1, 2, length, 64), is_causal=True, scale=scale)


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_misaligned_views(device, offset):
    def shifted(x):
        return x.new_empty(x.numel() + offset)[offset:].view_as(x).copy_(x)

    assert_accurate([shifted(x) for x in operands(device, 2, 2, 100, 64)])


def test_gradient_layouts(device):
    inputs = operands(device, 2, 2, 100, 64)
    row = torch.randn_like(inputs[0][:1, :1, :1])
    expanded = row.expand_as(inputs[0])
    expected = assert_accurate(inputs, expanded.contiguous())
    padded_rows = row.new_empty(2, 2, 100, 72)[..., :64].copy_(row)
    offset_by_one = row.new_empty(2, 2, 100, 65)[..., 1:].copy_(row)
    for grad_out in (padded_rows, offset_by_one, expanded):
        assert_same(ours(inputs, grad_out), expected)
    assert_accurate(inputs, row[..., :1].expand_as(inputs[0]))


@pytest.mark.parametrize("dim", [128, 512])
def test_expanded_key_and_value(device, dim):
    query, key, value = operands(device, 2, 8, 65, dim)
    assert_accurate(
        [query, key[:1, :1].expand_as(key), value[:, :1].expand_as(value)],
        attn_mask=torch.rand(65, 65, device=device) < 0.5,
    )


@pytest.mark.parametrize("sizes", [(0, 2, 5, 7), (2, 0, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0)], ids=str)
def test_empty(device, sizes):
    batch, heads, queries, keys = sizes
    inputs = operands(device, batch, heads, queries, 16, keys)
    found = ours(inputs, torch.ones_like(inputs[0]))
    assert [result.shape for result in found] == [x.shape for x in (inputs[0], *inputs)]
    assert not any(result.any() for result in found)
    bias = torch.zeros(queries, keys, device=device, requires_grad=True)
    sinks = torch.ones(heads, device=device, requires_grad=True)
    assert_accurate(inputs, attn_mask=bias, sinks=sinks, with_lse=True)


@pytest.mark.parametrize("dim", [40, 128, 256, 520])
def test_nan_past_the_end(device, dim):
    def inside_nan(x):
        larger = x.new_full((2, 2, x.shape[2] + 200, dim + 24), torch.nan)
        return larger[:, :, : x.shape[2], :dim].copy_(x)

    inputs = [inside_nan(x) for x in operands(device, 2, 2, 70, dim, 133)]
    assert_accurate(inputs, inside_nan(torch.randn_like(inputs[0])))


def test_batch_65536(gpu):
    assert_accurate(operands(gpu, 65536, 2, 4, 64, dtype=torch.float16))


def needs_gib(count):
    if torch.cuda.mem_get_info()[0] < count << 30:
        pytest.skip(f"needs {count} GiB of free GPU memory")


def test_workspace_past_2_31(gpu):
    needs_gib(24)
    assert_accurate(operands(gpu, 16600, 16, 1, 128, 2))
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "head", "row"])
def test_offsets_past_2_32(gpu, dim):
    needs_gib(10)
    storage = torch.empty(2**32 + 2**22, dtype=torch.bfloat16, device=gpu)
    inputs = operands(gpu, 3, 3, 129, 64)
    strides = list(inputs[0].stride())
    strides[dim] = 2**32 // (inputs[0].shape[dim] - 1) + 64
    spread = [
        storage.as_strided(x.shape, strides, index * 2**20).copy_(x)
        for index, x in enumerate(inputs)
    ]
    assert_accurate(spread, is_causal=True)
    del storage, spread
    torch.cuda.empty_cache()


def test_busy_side_stream(gpu):
    inputs = operands(gpu, 2, 4, 500, 64)
    expected = ours(inputs, inputs[0], is_causal=True)
    late = [torch.full_like(x, torch.nan) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        torch._foreach_copy_(late, inputs)
        found = ours(late, late[0], is_causal=True)
    torch.cuda.synchronize()
    assert_same(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current(gpu):
    assert_accurate(operands("cuda:1", 2, 4, 300, 128))
    assert torch.cuda.current_device() == 0


def test_nan_in_one_head_stays_there(device):
    query, key, value = operands(device, 1, 300, 130, 64)
    expected = cute_attn.sdpa(query, key, value)
    key[:, ::2], value[:, ::2] = torch.nan, torch.nan
    found = cute_attn.sdpa(query, key, value)
    assert found[:, ::2].isnan().all() and found[:, 1::2].equal(expected[:, 1::2])
