"""The accuracy of tangents and double backwards, in each family and on the CPU."""

from itertools import pairwise

import pytest
import torch
from second_order import assert_accurate, direction_for
from serving import ints
from support import (
    HALVES,
    additive,
    assert_near_exact,
    new_memory_is_nan,
    operands,
    patchy_mask,
    peak_bytes,
    peaked,
    random_blocks,
    sink_like,
)

import cute_attn
from cute_attn import accuracy

dtypes = pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
dims = pytest.mark.parametrize("dim", [64, 128])


def every_option(inputs):
    query, key, _ = inputs
    heads, queries, keys = *query.shape[1:3], key.shape[2]
    slopes, sinks = torch.rand(2, heads, device=query.device)
    return {
        "bias": torch.randn(heads, queries, keys).to(query).requires_grad_(),
        "sinks": sinks.requires_grad_(),
        "alibi_slopes": slopes / 50,
        "softcap": 3.0,
        "is_causal": True,
        "dropout_p": 0.25,
        "with_lse": True,
    }


@dtypes
@dims
def test_lengths_around_tile_edges(gpu, dtype, dim):
    for queries, keys in [
        (127, 129),
        (128, 64),
        (129, 31),
        (65, 257),
        (1, 200),
        (391, 5),
        (777, 777),
    ]:
        # A largest error means little unless it is taken over many rows, and many sinks.
        inputs = operands(gpu, 2, 128 if queries == 1 else 32, queries, dim, keys, None, 16, dtype)
        assert_accurate(inputs)
        assert_accurate(inputs, **every_option(inputs))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "dim", "dim_v"),
    [(torch.bfloat16, 40, 24), (torch.float16, 72, 128), (torch.float32, 136, 72)],
    ids=str,
)
def test_ragged_edges_with_every_option(device, dtype, dim, dim_v):
    inputs = operands(device, 1, 8, 131, dim, 150, dim_v, 4, dtype)
    assert_accurate(inputs, **every_option(inputs))


@dtypes
@pytest.mark.parametrize(
    ("dim", "dim_v"), [(3, 5), (8, 8), (32, 32), (72, 72), (192, 128), (64, 256), (328, 280)]
)
def test_head_dims(gpu, dtype, dim, dim_v):
    inputs = operands(gpu, 2, 8, 150, dim, 210, dim_v, 2, dtype)
    assert_accurate(inputs, is_causal=True, causal_align="bottom_right")


@dtypes
@dims
@pytest.mark.parametrize("shape", [peaked, sink_like])
@pytest.mark.parametrize("score", [9, 23])
def test_one_key_dominates(device, dtype, dim, shape, score):
    inputs = shape(
        operands(device, 2, 4 if device == "cpu" else 16, 263, dim, 261, dtype=dtype), score
    )
    assert_accurate(inputs)
    assert_accurate(inputs, is_causal=True, dropout_p=0.1, with_lse=True)


@dtypes
@pytest.mark.parametrize(
    "options",
    [
        {"window": (100, 37)},
        {"window": (0, 0)},
        {"is_causal": True, "causal_align": "bottom_right"},
        {"softcap": 0.7},
        {"scale": -0.1},
    ],
    ids=str,
)
def test_options_one_by_one(device, dtype, options):
    assert_accurate(operands(device, 2, 4, 450, 128, 300, 64, 1, dtype), **options)


@dtypes
def test_rows_with_no_key(device, dtype):
    inputs = operands(device, 2, 4, 300, 64, 700, dtype=dtype)
    mask = patchy_mask((2, 1, 300, 700), device)
    mask[:, :, 5], mask[0, :, 128:], mask[..., 600:] = False, False, False
    for given in (mask, additive(mask, dtype)):
        found = assert_accurate(inputs, attn_mask=given, with_lse=True)
        assert not any(found[name][:, :, 5].any() for name in ("tout", "tlse", "ddQ", "ddout"))
        assert not found["ddK"][:, :, 600:].any() and not found["ddV"][:, :, 600:].any()


@dims
@pytest.mark.parametrize("size", [(128, 128), (48, 80)], ids=str)
def test_sparse_masks(device, dim, size):
    inputs = operands(device, 1, 4, 500, dim, 900, kv_heads=2)
    sparse, dense = random_blocks(device, (1, 4), 500, 900, size)
    assert_accurate(inputs, sparse=sparse, attn_mask=dense)
    bias = torch.randn(500, 900).to(inputs[0]).requires_grad_()
    assert_accurate(inputs, sparse=sparse, attn_mask=dense, bias=bias)


@pytest.mark.parametrize("keys", [300, 5000])
@pytest.mark.parametrize("fill", [None, torch.finfo(torch.bfloat16).min, -1e4])
def test_key_masks(gpu, keys, fill):
    inputs = operands(gpu, 3, 4, 200, 128, keys)
    mask = torch.arange(keys, device=gpu) < ints([keys, 70, keys // 2], gpu)[:, None, None, None]
    given = mask if fill is None else torch.where(mask, 0, fill).bfloat16()
    assert_accurate(inputs, attn_mask=given)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(4, 4, 150, 210), (4, 1, 150, 210), (150, 210), (4, 1, 1, 210), (1, 4, 1, 210)],
    ids=str,
)
def test_a_bias_of_any_shape(device, dtype, shape):
    inputs = operands(device, 4, 4, 150, 64, 210, dtype=dtype)
    bias = torch.randn(shape[::-1]).to(inputs[0]).permute(*reversed(range(len(shape))))
    assert_accurate(inputs, bias=bias.requires_grad_())
    assert_accurate(inputs, bias=torch.zeros(shape, device=device, requires_grad=True))


@dtypes
def test_scores_far_from_zero(device, dtype):
    inputs = operands(device, 2, 4, 150, 64, 210, dtype=dtype)
    bias = torch.randn(150, 210, device=device) + 3000 * torch.randn(150, 1, device=device)
    assert_accurate(inputs, bias=bias.requires_grad_())


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float32, 40)], ids=str
)
def test_packed_sequences(device, dtype, dim):
    starts_q, starts_k = [7, 7, 300, 301, 340, 370, 500], [20, 50, 400, 528, 528, 600, 685]
    inputs = [x[0].transpose(0, 1) for x in operands(device, 1, 8, 510, dim, 700, None, 4, dtype)]
    options = {"sinks": torch.randn(8, device=device, requires_grad=True)}
    seeds = torch.randn_like(inputs[0]), direction_for(inputs, options)
    grad_lse = torch.randn(8, 510, device=device)
    mask = torch.zeros(510, 700, dtype=torch.bool, device=device)
    for (q0, q1), (k0, k1) in zip(pairwise(starts_q), pairwise(starts_k), strict=True):
        mask[q0:q1, k0:k1] = torch.ones(q1 - q0, k1 - k0).tril(k1 - k0 - q1 + q0)
    grad_lse[:, :7] = grad_lse[:, 500:] = 0

    def packed(*tensors, **keywords):
        offsets = ints(starts_q, device), ints(starts_k, device)
        return cute_attn.varlen_sdpa(*tensors, *offsets, 293, 350, is_causal=True, **keywords)

    def masked(*tensors, **keywords):
        out, lse = accuracy.unfused(
            *(x.transpose(0, 1) for x in tensors), attn_mask=mask, enable_gqa=True, **keywords
        )
        is_stray = (torch.arange(510, device=device) - 7) % 510 >= 493
        return out.transpose(0, 1), lse.masked_fill(is_stray, 0)

    with new_memory_is_nan():
        found = accuracy.derivatives(packed, inputs, *seeds, None, grad_lse, **options)
    exact, baseline = (
        accuracy.derivatives(masked, inputs, *seeds, wide, grad_lse, **options)
        for wide in (torch.float64, None)
    )
    del exact["out"]
    assert_near_exact(found, exact, baseline)


@dims
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "queries", "keys"),
    [(1, 14, 2, 700, 700), (1, 2, 2, 5000, 77), (1, 6, 1, 3000, 200), (33, 8, 8, 300, 250)],
    ids=["group", "queries", "both", "neither"],
)
def test_split_walks(gpu, dim, batch, heads, kv_heads, queries, keys):
    inputs = operands(gpu, batch, heads, queries, dim - 8, keys, dim - 16, kv_heads)
    assert_accurate(inputs, window=(500, 0))
    assert_accurate(inputs, attn_mask=patchy_mask((heads, queries, keys), gpu), dropout_p=0.2)


@dtypes
def test_results_repeat_to_the_bit(gpu, dtype):
    inputs = operands(gpu, 2, 8, 700, 128, kv_heads=2, dtype=dtype)
    options = {"bias": torch.randn(700, 700).to(inputs[0]).requires_grad_(), "enable_gqa": True}
    seeds = torch.randn_like(inputs[0]), direction_for(inputs, options)
    first, second = (accuracy.derivatives(cute_attn.sdpa, inputs, *seeds, **options) for _ in "ab")
    assert all(first[name].equal(second[name]) for name in first)


def test_nan_stays_in_its_head(gpu):
    inputs = operands(gpu, 2, 2, 100, 128)
    grad_out, direction = torch.randn_like(inputs[0]), direction_for(inputs, {})
    clean = accuracy.derivatives(cute_attn.sdpa, inputs, grad_out, direction)
    direction[1][0, 1, 3, 5] = torch.nan
    found = accuracy.derivatives(cute_attn.sdpa, inputs, grad_out, direction)
    assert found["tout"][0, 1].isnan().all()
    assert all(
        x[1].equal(clean[name][1]) and x[0, 0].equal(clean[name][0, 0]) for name, x in found.items()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_65536_tokens_take_linear_memory(gpu, dtype):
    """The scores alone would take 8 GiB in 16 bits. A float32 backward has 512 MiB of scratch."""
    inputs = operands(gpu, 1, 1, 1 << 16, 64, dtype=dtype)
    grad_out, direction = torch.randn_like(inputs[0]), direction_for(inputs, {})
    found = {}
    used = peak_bytes(
        lambda: found.update(accuracy.derivatives(cute_attn.sdpa, inputs, grad_out, direction))
    )
    assert used <= 24 * inputs[0].nbytes + (dtype == torch.float32) * (600 << 20)

    def last(tensors):
        return [tensors[0][:, :, -256:], *tensors[1:]]

    exact, baseline = (
        accuracy.derivatives(
            accuracy.unfused, last(inputs), *last([grad_out]), last(direction), wide
        )
        for wide in (torch.float64, None)
    )
    by_query = {name: found[name][:, :, -256:] for name in ("out", "tout", "ddQ", "ddout")}
    assert_near_exact(by_query, {name: exact[name] for name in by_query}, baseline)
