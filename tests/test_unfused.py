"""Head dims over 256, and fp32: the kernels that work through bounded scratch."""

import itertools

import pytest
import torch
from support import (
    HALVES,
    additive,
    assert_accurate,
    assert_within_rule,
    named_results,
    new_memory_is_nan,
    operands,
    ours,
    patchy_mask,
    peak_bytes,
    peaked,
    sink_like,
)

import cute_attn
from cute_attn import accuracy, library

KINDS = [(torch.bfloat16, 320), (torch.float32, 48), (torch.float32, 136)]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("dim", [257, 264, 320, 511, 512, 576, 777, 1024])
def test_wide_heads(unfused, dtype, dim):
    assert_accurate(operands(unfused, 2, 2, 200, dim, 333, dtype=dtype), is_causal=dim % 2 == 1)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_queries_that_are_their_own_keys(unfused, dtype):
    query, _, value = operands(unfused, 4, 8, 1024, 512, dtype=dtype)
    assert_accurate([query, query, value])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_dominant_key_in_another_chunk(dtype):
    query, _, value = operands("cuda", 1, 2, 700, 512, dtype=dtype)
    with library.restricted("unfused", scratch_kib=300):
        assert cute_attn.explain(query, query, value).forward.splits > 2
        assert_accurate([query, query, value])


def without_the_output(*inputs, **options):
    """A plain call, whose backward finds NaN in place of the output that it kept."""
    out = cute_attn.sdpa(*inputs, **options)
    result = out.clone()
    out.data.fill_(torch.nan)
    return result


def assert_sums_delta(inputs, scratch_kib=0):
    grad_out = torch.randn(*inputs[0].shape[:3], inputs[2].shape[3]).to(inputs[0])
    with new_memory_is_nan(), library.restricted("forward|k256", scratch_kib=scratch_kib):
        found = accuracy.results(without_the_output, inputs, grad_out, enable_gqa=True)
    assert_within_rule(found, inputs, grad_out, enable_gqa=True)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("keys", [1, 77, 256, 257, 600, 1024])
def test_few_keys_sum_their_delta(dtype, keys):
    inputs = operands("cuda", 3, 8, 901, 328, keys, max(keys, 280), 2, dtype)
    for given in (inputs, peaked(inputs, 9), peaked(inputs, 23), sink_like(inputs, 300)):
        assert_sums_delta(given)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.sanitize
@pytest.mark.parametrize("scratch_kib", [0, 700, 2000])
def test_summed_delta_in_chunks(scratch_kib):
    """The limits cut the queries and the heads, but leave the keys whole."""
    assert_sums_delta(operands("cuda", 2, 3, 700, 264, 260), scratch_kib)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("dim", "dim_v"), [(40, 264), (264, 8), (456, 392), (1024, 1024)])
@pytest.mark.parametrize("keys", [43, 256, 257, 449, 512])
def test_the_fused_forward_of_few_keys(dtype, dim, dim_v, keys):
    """A block takes several work tiles. Rising scores make it rescale its first keys' weights."""
    query, key, value = inputs = operands("cuda", 3, 20, 601, dim, keys, dim_v, 5, dtype)
    rising = [query.clone(), key.clone(), value]
    rising[0][:, :, ::3, 0], rising[1][..., 0] = dim**0.5, torch.linspace(-9, 9, keys)
    with library.restricted("wide_forward|backward"):
        for given in (inputs, rising):
            assert_accurate(given, enable_gqa=True, with_lse=True)
            assert_accurate(given, enable_gqa=True, is_causal=True, causal_align="bottom_right")
        assert_accurate(inputs, enable_gqa=True, window=(70, 9))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [500, 900])
def test_a_wide_backward_meets_huge_scores_again(keys):
    """Scores near 1e9 that were summed in another order would give probabilities of e^100."""
    query, key, value = operands("cuda", 2, 8, 600, 512, keys)
    grad_out = torch.ones_like(query)
    found = accuracy.results(cute_attn.sdpa, [query * 2**14, key * 2**14, value], grad_out)
    assert (found["dV"].float().sum(2) - 600).abs().max() < 3


@pytest.mark.parametrize("dim", [72, 264, 384, 456])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (300, 9)}], ids=str)
def test_queries_that_meet_many_tiles_of_keys(unfused, dim, options):
    """A block then takes several work tiles, and each of those several tiles of scores."""
    inputs = operands(unfused, 1, 9, 2100, dim, 2900, 264, 3)
    assert_accurate(inputs, enable_gqa=True, **options)


@pytest.mark.parametrize("dim", [1, 7, 16, 64, 65, 128, 256, 500, 1024])
@pytest.mark.parametrize("is_causal", [False, True])
def test_fp32(unfused, dim, is_causal):
    assert_accurate(
        operands(unfused, 2, 4, 300, dim, 450, dtype=torch.float32), is_causal=is_causal
    )


def test_fp32_does_not_drift_over_a_long_sum(unfused):
    inputs = operands(unfused, 1, 1, 8192, 64, dtype=torch.float32)
    assert_accurate(inputs)
    inputs[2] += 3  # Truncation would show most in an output whose sum keeps its sign.
    assert_within_rule({"out": cute_attn.sdpa(*inputs)}, inputs, None)


@pytest.mark.parametrize("path", ["split", "fp64"])
@pytest.mark.parametrize(
    "signs", [(1, -1, 0, 0), (-1, 1, 0, 0), (0, 0, 1, -1), (0, 0, -1, 0)], ids=str
)
def test_fp32_over_its_range(unfused, path, signs):
    """Powers of two change no digit, in whatever tensors they are."""
    tensors = [
        *operands(unfused, 1, 8, 200, 64, dtype=torch.float32),
        torch.randn(1, 8, 200, 64, device=unfused),
    ]
    size = 12 if path == "split" else 90
    q, k, v, g = gains = [2.0 ** (size * sign) for sign in signs]
    *scaled, grad_out = (x * gain for x, gain in zip(tensors, gains, strict=True))
    found = named_results(scaled, grad_out)
    for name, gain in zip(found, (v, k * v * g, q * v * g, g), strict=True):
        found[name] /= gain
    assert_within_rule(found, tensors[:3], tensors[3])
    # The device picks the path. Ordinary inputs are split, and only that path gives their bits.
    assert found["out"].equal(named_results(tensors[:3], tensors[3])["out"]) == (path == "split")


@pytest.mark.parametrize("gain", [1e4, 1e12, 1e30])
def test_fp32_rows_of_unlike_magnitude(unfused, gain):
    inputs = operands(unfused, 1, 8, 200, 64, dtype=torch.float32)
    inputs[2][:, :, 100:] *= gain
    found = {"out": cute_attn.sdpa(*inputs, is_causal=True)[:, :, :100]}
    assert_within_rule(found, inputs, None, slice(100), is_causal=True)


@pytest.mark.parametrize("gain", [2.0**10, 2.0**20, 2.0**40])
def test_fp32_columns_of_unlike_magnitude(unfused, gain):
    inputs = operands(unfused, 1, 8, 200, 64, dtype=torch.float32)
    inputs[0][..., 3] *= gain
    inputs[1][..., 3] /= gain
    assert_within_rule({"out": cute_attn.sdpa(*inputs)}, inputs, None)


@pytest.mark.parametrize("outlier", [200, 1e7])
def test_fp32_outlier_that_the_sample_misses(unfused, outlier):
    inputs = operands(unfused, 2, 8, 700, 64, dtype=torch.float32)
    grad_out = torch.randn_like(inputs[0])
    inputs[2][1, 7, 699, 5] = grad_out[1, 7, 3, 5] = outlier
    found = {name: x[:1] for name, x in named_results(inputs, grad_out).items()}
    assert_within_rule(found, [x[:1] for x in inputs], grad_out[:1])


def test_fp32_loss_on_the_lse_alone(unfused):
    inputs = operands(unfused, 2, 4, 300, 64, dtype=torch.float32)
    assert_accurate(inputs, torch.zeros_like(inputs[0]), with_lse=True)


@pytest.mark.parametrize("shape", [*itertools.product((1, 2), (1, 3), (1, 150), (1, 300))], ids=str)
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_fp32_mask_gradient(unfused, shape, softcap):
    mask = additive(patchy_mask(shape, unfused), torch.float32) + torch.randn(shape, device=unfused)
    inputs = operands(unfused, 2, 3, 150, 32, 300, dtype=torch.float32)
    assert_accurate(inputs, attn_mask=mask.requires_grad_(), softcap=softcap, with_lse=True)


@pytest.mark.gpu
@pytest.mark.parametrize("scratch_kib", [0, 100, 200, 900])
@pytest.mark.parametrize("mask", [(1, 1, 6), (5, 1, 1), (5, 1, 6), (5, 7, 1), (1, 1, 1)], ids=str)
def test_fp32_mask_gradient_of_many_heads(mask, scratch_kib):
    """Chunks then start and end within the heads that share a plane of the mask."""
    inputs = [x.unflatten(0, (5, 7)) for x in operands("cuda", 35, 6, 49, 32, dtype=torch.float32)]
    bias = torch.randn(*mask, 49, 49, device="cuda", requires_grad=True)
    with library.restricted("unfused", scratch_kib=scratch_kib):
        assert_accurate(inputs, attn_mask=bias)


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
@pytest.mark.parametrize("scratch_kib", [300, 2000, 9000, 40000])
@pytest.mark.parametrize("family", ["sm80", pytest.param("sm90", marks=pytest.mark.hopper)])
@pytest.mark.gpu
def test_in_many_chunks(family, dtype, dim, scratch_kib):
    inputs = operands("cuda", 2, 8, 400, dim, 700, kv_heads=2, dtype=dtype)
    bias = additive(patchy_mask((8, 400, 700), "cuda"), dtype) + 8 * torch.randn(8, 400, 700).to(
        inputs[0]
    )
    sinks = torch.randn(8, device="cuda", requires_grad=True)
    with library.restricted(f"^{family}_unfused|mask_gradient", scratch_kib=scratch_kib):
        assert scratch_kib > 2000 or cute_attn.explain(*inputs, enable_gqa=True).forward.splits > 1
        assert_accurate(inputs, enable_gqa=True, is_causal=True, causal_align="bottom_right")
        assert_accurate(
            inputs,
            enable_gqa=True,
            attn_mask=bias.requires_grad_(),
            sinks=sinks,
            dropout_p=0.1,
            with_lse=True,
        )


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 512), (torch.float32, 64)], ids=str)
def test_memory_at_163840_tokens(unfused, dtype, dim):
    query, key, value = inputs = operands(unfused, 1, 1, 163840, dim, dtype=dtype)
    scratch, found = 512 << 20, []
    used = peak_bytes(lambda: found.extend(ours(inputs, value, is_causal=True)))
    assert used <= 4 * query.nbytes + 3 * 4 * query.numel() + scratch
    assert peak_bytes(lambda: cute_attn.sdpa(*inputs, is_causal=True)) <= query.nbytes + scratch
    # Under the causal mask, the last rows of the results depend on the last queries alone.
    last = slice(-100, None)
    found = {name: x[:, :, last] for name, x in zip(("out", "dQ", "dK", "dV"), found, strict=True)}
    options = {"is_causal": True, "causal_align": "bottom_right"}
    assert_within_rule(found, [query[:, :, last], key, value], value[:, :, last], last, **options)
