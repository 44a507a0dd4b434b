"""Output and gradients of the CUDA kernels, over head dims, dtypes and lengths."""

import re

import pytest
import torch
from support import (
    HALVES,
    additive,
    assert_accurate,
    assert_within_rule,
    costs,
    judged,
    new_memory_is_nan,
    only,
    operands,
    ours,
    patchy_mask,
    peak_bytes,
    peaked,
    required_options,
    sink_like,
)
from variants import OF_SDPA as VARIANTS
from variants import inputs_for, plain_mask, tileable_bias

import cute_attn
from cute_attn import accuracy, library
from cute_attn._api.attention import bind
from cute_attn._api.options import Options
from cute_attn._ops import attention as ops


def option_sets(variant, inputs):
    """Between them, they reach every branch of the variant."""
    sets = [{}, {"is_causal": True}]
    heads, queries, keys = *inputs[0].shape[1:3], inputs[1].shape[2]
    if variant["general"]:
        bias = torch.randn(heads, queries, keys, device="cuda", dtype=inputs[0].dtype)
        slopes, sinks = torch.rand(2, heads, device="cuda")
        sets[0] = {"attn_mask": patchy_mask((2, 1, queries, keys), "cuda"), "deterministic": True}
        sets[1] |= {"attn_mask": bias.requires_grad_(), "softcap": 3.0, "alibi_slopes": slopes / 50}
        sets[1] |= {"sinks": sinks.requires_grad_(), "dropout_p": 0.25, "with_lse": True}
    elif "sinks" in variant["features"]:
        sets[1]["sinks"] = torch.randn(inputs[0].shape[1]).to(inputs[0])
    if plain_mask(variant) == "key_mask":
        visible = torch.rand(2, 1, 1, keys, device="cuda") < 0.9
        sets[0]["attn_mask"] = visible
        sets[1]["attn_mask"] = torch.randn_like(visible, dtype=inputs[0].dtype)
    if plain_mask(variant) == "bool_mask":
        sets[0]["attn_mask"] = patchy_mask((2, 1, queries, keys), "cuda")
        sets[1]["attn_mask"] = torch.rand(heads, queries, keys, device="cuda") < 0.9
    if plain_mask(variant) == "bias":
        # Only half of the keys have values, so that there are tiles of every kind.
        sets[0]["attn_mask"], sets[1]["attn_mask"] = tileable_bias(inputs), tileable_bias(inputs)
        values = sets[0]["attn_mask"].detach()
        values[..., keys // 2 :] = 0
        values.masked_fill_(~patchy_mask((queries, keys), "cuda"), -torch.inf)
    if "ordered" in variant["features"]:
        sets = [options | {"deterministic": True} for options in sets]
    return [options | required_options(variant, inputs) | {"enable_gqa": True} for options in sets]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_lengths_around_tile_edges(variant, dtype):
    rows, columns = variant["queries"], variant["keys"]
    lengths = [(rows + q, columns + k) for q, k in [(-1, 1), (0, 0), (1, -1), (1, 1)]]
    lengths += [(1, 3 * columns + 5), (3 * rows + 7, 5), (4 * rows, 5 * columns), (777, 777)]
    with only(variant):
        for queries, keys in lengths:
            # A largest error means little unless it is taken over many rows, and many sinks.
            inputs = inputs_for(variant, 128 if queries == 1 else 32, queries, keys, dtype)
            for options in option_sets(variant, inputs):
                assert_accurate(inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_one_key_dominates(variant, dtype):
    normal = inputs_for(variant, 32, 2 * variant["queries"] + 7, 2 * variant["keys"] + 5, dtype)
    misses = []
    with only(variant):
        for inputs in (shape(normal, score) for shape in (peaked, sink_like) for score in (9, 23)):
            sets = option_sets(variant, inputs)
            if variant["general"]:  # The softcap of the others flattens a peak.
                sets.append(
                    {"dropout_p": 0.1, "enable_gqa": True} | required_options(variant, inputs)
                )
            for options in sets:
                misses += [x for x in accuracy.errors(*judged(inputs, **options)) if not x.ok]
    assert all(is_known_miss(x, variant) for x in misses), misses
    if misses:
        worst = max(misses, key=lambda x: x.measured / x.allowed)
        pytest.xfail(f"docs/api.md lists this miss of the accuracy rule: {worst}")


def is_known_miss(error, variant):
    """These do not pass. But they must not grow, and no other result may join them."""
    names = ("dQ", "dK", "out") if variant["arithmetic"] in ("split", "fp64") else ("dQ", "dK")
    if plain_mask(variant) == "bias":  # Its gradient is the dS that dQ and dK are made of.
        names += ("dattn_mask",)
    return error.name in names and error.measured < 3 * error.allowed


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "variant",
    [
        x
        for x in VARIANTS
        if x.values[0]["pass"] == "forward"
        and x.values[0]["arithmetic"] != "bf16x3"
        and not plain_mask(x.values[0])
    ],
)
def test_a_single_key_gives_its_value(variant, dtype):
    query, key, value = inputs = inputs_for(variant, 32, 200, 1, dtype)
    options = required_options(variant, inputs)
    if "dropout_p" in options:
        options = {"dropout_p": 0.5}  # Its gain is exact.
    with only(variant):
        out = cute_attn.sdpa(query, key, value, enable_gqa=True, **options)
    values = value.repeat_interleave(2, dim=1).expand_as(out)
    if "dropout_p" in options:
        is_kept = out.any(-1, keepdim=True)
        assert abs(is_kept.float().mean() - 0.5) < 0.02 and out.equal(2 * values * is_kept)
        return
    assert_within_rule({"out": out}, [query, key, value], None, enable_gqa=True)
    # In 16 bits the rule's floor of one rounding would hide a weight that is off by as much.
    assert variant["fp32"] or out.equal(values)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("variant", VARIANTS)
def test_ragged_in_every_dim(variant):
    inputs = inputs_for(variant, 2, variant["queries"] + 3, 2 * variant["keys"] + 5, narrower=8)
    with only(variant):
        for options in option_sets(variant, inputs):
            found = ours(
                inputs,
                torch.ones_like(inputs[0][..., :1]).expand(-1, -1, -1, inputs[2].shape[3]),
                **{name: x for name, x in options.items() if name != "with_lse"},
            )
            assert all(result.isfinite().all() for result in found)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_more_tiles_than_the_card_runs_at_once(variant):
    inputs = inputs_for(variant, 32, 900, 1100, narrower=8)
    with only(variant):
        for options in option_sets(variant, inputs):
            assert_accurate(inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant",
    [x for x in VARIANTS if x.values[0]["general"] or plain_mask(x.values[0]) == "key_mask"],
)
@pytest.mark.parametrize("least_time_to_skip", [0, 1e9], ids=["skipping", "visiting"])
def test_key_masks(variant, least_time_to_skip):
    """Their tiles are open, mixed, hidden or filled, and start at odd addresses."""
    inputs = inputs_for(variant, 16, variant["queries"] + 9, 5 * variant["keys"] + 3, torch.half)
    dtype, keys = inputs[0].dtype, inputs[1].shape[2]
    lengths = torch.linspace(keys / 4, keys, 32, device="cuda").view(2, 16, 1, 1)
    visible = torch.arange(keys, device="cuda") < lengths
    masks = [
        visible[:, :1],
        visible.flip(-1),
        additive(visible[:, 3:4].flip(-1), dtype),
        additive(visible, dtype).clamp(min=-10000),
        (additive(visible[:1], torch.float32) + torch.randn(keys, device="cuda")).requires_grad_(),
    ]
    with only(variant), costs(least_time_to_skip=least_time_to_skip):
        for mask in masks[-1:] if variant["pass"] == "mask_gradient" else masks:
            assert_accurate(
                inputs, attn_mask=mask, enable_gqa=True, **required_options(variant, inputs)
            )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "mask"),
    [
        pytest.param((5, 2, 49, 24, 53), (1, 1, 49, 53), marks=pytest.mark.sanitize),
        ((2000, 4, 49, 32, 49), (1, 4, 49, 49)),
        ((7, 3, 64, 32, 64), (7, 3, 64, 64)),
        ((900, 3, 17, 16, 63), (1, 1, 1, 63)),
        ((900, 3, 33, 8, 20), (900, 1, 33, 20)),
    ],
    ids=str,
)
def test_short_backward(sizes, mask, dtype):
    inputs = operands("cuda", *sizes, dtype=dtype)
    bias = torch.randn(mask, device="cuda", dtype=dtype).requires_grad_()
    with library.restricted("forward|d32_short|short_backward"):
        assert "short_backward" in cute_attn.explain(*inputs, bias).mask_gradient.kernel
        assert_accurate(inputs, attn_mask=bias)
        assert_accurate(inputs, attn_mask=bias, is_causal=True, dropout_p=0.2, with_lse=True)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("leading", [(1, 4), (1, 1), (70, 1), (70, 4)], ids=str)
@pytest.mark.parametrize("dim", [24, 64])
def test_a_bias_gradient_on_wgmma_sums_many_terms(leading, dim):
    """The other family's tiles of statistics may be smaller than its own."""
    inputs = operands("cuda", 70, 4, 150, dim, 200, kv_heads=2)
    bias = torch.randn(*leading, 150, 200).to(inputs[0]).requires_grad_()
    mask = torch.rand(70, 1, 1, 200, device="cuda") < 0.8
    for name in ("sm90_backward_d.._bias", "sm80_backward_d256_small"):
        with library.restricted(f"forward|{name}|sm90_mask_gradient"):
            assert_accurate(inputs, attn_mask=mask, bias=bias, enable_gqa=True)
            assert_accurate(inputs, bias=bias, window=(20, 3), enable_gqa=True, with_lse=True)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [(1, 4, 49, 49), (50, 1, 4, 100, 49), (1, 1, 1, 49)], ids=str)
def test_short_forward_keeps_the_right_mask(mask):
    inputs = operands("cuda", 1000, 4, max(mask[-2], 49), 32, 49)
    inputs = [x.unflatten(0, (50, 20)) for x in inputs]
    bias = torch.randn(mask, device="cuda", dtype=inputs[0].dtype)
    with library.restricted("short_forward|backward"):
        assert_accurate(inputs, attn_mask=bias)


CARRYING = [x for x in VARIANTS if x.values[0]["features"] == ["whole_heads"]]


@pytest.mark.gpu
@pytest.mark.parametrize("variant", CARRYING)
def test_whole_heads_under_a_window(variant):
    """A tile of queries then starts and ends its sum on other tiles of keys than its neighbour."""
    inputs = operands("cuda", 20, 16, 300, variant["dim"], 520)
    with only(variant):
        assert_accurate(inputs, window=(70, 40), causal_align="bottom_right")


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "kv_heads"), [(1024, 16), (250, 4)])
@pytest.mark.parametrize("variant", CARRYING)
def test_the_longest_whole_heads(variant, queries, kv_heads):
    inputs = operands("cuda", 160 // kv_heads, 16, queries, variant["dim"], 300, kv_heads=kv_heads)
    with only(variant):
        assert_accurate(inputs, is_causal=True, enable_gqa=True)


BOTTOM_RIGHT = {"is_causal": True, "causal_align": "bottom_right"}
DEFERRING = [x for x in VARIANTS if x.values[0]["defers"]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "keys", "band"),
    [
        pytest.param(500, 500, {}, id="full"),
        pytest.param(500, 500, {"is_causal": True}, id="causal"),
        pytest.param(300, 700, {"is_causal": True}, id="unseen-keys"),
        pytest.param(700, 300, BOTTOM_RIGHT, id="blind-queries"),
        pytest.param(650, 520, {"window": (70, 40)}, id="window"),
    ],
)
@pytest.mark.parametrize("variant", DEFERRING)
def test_deferred_grad_q_in_chunks(variant, queries, keys, band):
    inputs = operands("cuda", 3, 14, queries, variant["dim"], keys, variant["dim_v"], kv_heads=7)
    options = band | required_options(variant, inputs) | {"enable_gqa": True}
    with only(variant, scratch_kib=1):
        assert cute_attn.explain(*inputs, **options).backward.splits > 1
        assert_accurate(inputs, with_lse=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", DEFERRING)
def test_deferred_grad_q_of_narrow_heads(variant):
    """Whole panels then lie beyond the tensors."""
    inputs = operands("cuda", 4, 16, 512, 56, kv_heads=4)
    with only(variant):
        assert_accurate(
            inputs, is_causal=True, enable_gqa=True, **required_options(variant, inputs)
        )


FUSING_PRE_POST = [
    x for x in VARIANTS if {*x.values[0]["features"]} - {"only_dropout"} == {"fuses_pre_post"}
]


@pytest.fixture
def small_calls_fuse():
    """Plans otherwise fuse the passes only into calls that take long to check."""
    with costs(least_steps_to_fuse=0, least_waves_to_fuse=0):
        yield


def fuses_pre_post(inputs, **options):
    call, sparsity, _ = bind(*inputs, None, Options(**options))
    return ops.explain(call, sparsity)["passes"][1]["pre_post_distance"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "keys", "band"),
    [
        pytest.param(150, 900, {}, id="full"),
        pytest.param(333, 1100, BOTTOM_RIGHT, id="causal"),
        pytest.param(200, 2000, {"window": (5, 800)}, id="unseen-keys"),
    ],
)
@pytest.mark.parametrize("variant", FUSING_PRE_POST)
@pytest.mark.usefixtures("small_calls_fuse")
def test_enough_heads_to_fuse_pre_post(variant, queries, keys, band):
    dim, dim_v = variant["dim"] - 8, variant["dim_v"] - 16
    inputs = operands("cuda", 9, 20, queries, dim, keys, dim_v, kv_heads=10)
    options = band | {"enable_gqa": True, "sinks": torch.rand(20, device="cuda").requires_grad_()}
    options |= required_options(variant, inputs)
    with only(variant):
        assert fuses_pre_post(inputs, **options)
        deterministic = variant["general"]
        assert_accurate(inputs, with_lse=True, deterministic=deterministic, **options)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "variant",
    [x for x in FUSING_PRE_POST if re.search("(d64|turns_general|pair_d128|d192_128|d256)$", x.id)],
)
@pytest.mark.usefixtures("small_calls_fuse")
def test_pre_post_of_ragged_heads(variant):
    inputs = operands("cuda", 1, 40, 19, variant["dim"] - 8, 777, variant["dim_v"] - 16)
    with only(variant):
        assert fuses_pre_post(inputs)
        assert_accurate(inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [x for x in FUSING_PRE_POST if x.values[0]["general"]])
@pytest.mark.usefixtures("small_calls_fuse")
def test_semaphores_of_tiles_that_take_a_step_or_two(variant):
    """Their blocks draw the next tile late, and must not wait for ever to do so."""
    inputs = operands("cuda", 8, 16, 1050, variant["dim"])
    options = {"is_causal": True, "deterministic": True}
    with only(variant):
        first = assert_accurate(inputs, inputs[0], **options)
        assert all(map(torch.equal, first, ours(inputs, inputs[0], **options)))


@pytest.mark.parametrize("dim", [8, 40, 56, 72, 120])
def test_adjacent_rows_that_split_sectors(gpu, dim):
    for queries in (1, 15, 17, 200):
        assert_accurate(operands(gpu, 16, 8, queries, dim, 77))


def test_every_head_dim(gpu):
    for dim in range(1, 257):
        assert_accurate(
            operands(gpu, 1, 16, 70, dim, 90, dtype=HALVES[dim % 2]), is_causal=dim % 3 == 0
        )


@pytest.mark.parametrize("dim", [24, 64, 96, 128, 160, 256, 512])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_kind_of_card_has_tiles(any_card, dtype, dim):
    inputs = operands(any_card, 2, 4, 300, dim, kv_heads=2, dtype=dtype)
    assert_accurate(inputs, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    "dims", [(192, 128), (128, 192), (8, 256), (256, 8), (64, 33), (40, 96), (576, 512), (64, 300)]
)
def test_value_head_dim_differs(gpu, dims):
    assert_accurate(operands(gpu, 2, 2, 200, dims[0], 150, dims[1]), is_causal=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("dim_v", [64, 320])
def test_maximum_keeps_rising(gpu, dtype, dim_v):
    query, key, value = operands(gpu, 1, 2, 200, 64, 2000, dim_v, dtype=dtype)
    query[..., 0], key[..., 0] = 8, torch.linspace(-30, 30, 2000)
    assert_accurate([query, key, value])


@pytest.mark.parametrize("dim", [64, 128, 192, 256, 512])
def test_repeats_agree(gpu, dim):
    """A race shows as a result that moves. Only dQ's order of additions may vary."""
    inputs = operands(gpu, 4, 16, 1800, dim)
    grad_out = torch.randn_like(inputs[0])
    first = ours(inputs, grad_out, is_causal=True)
    for _ in range(20):
        out, grad_q, grad_k, grad_v = ours(inputs, grad_out, is_causal=True)
        assert out.equal(first[0]) and grad_k.equal(first[2]) and grad_v.equal(first[3])
        torch.testing.assert_close(grad_q, first[1], atol=1e-5, rtol=2**-7)


@pytest.mark.parametrize("dim", [40, 128])
def test_views_and_groups_are_not_copied(gpu, dim):
    packed = torch.randn(2, 4096, 12, dim, device=gpu, dtype=torch.bfloat16)
    query, key, value = packed.transpose(1, 2).split([8, 2, 2], dim=1)
    used = peak_bytes(lambda: cute_attn.sdpa(query, key, value, enable_gqa=True))
    assert query.nbytes <= used < query.nbytes + key.nbytes


def test_backward_memory_is_linear(gpu):
    inputs = operands(gpu, 1, 1, 32768, 64)
    # The output, three gradients, dQ in fp32, and a few floats a row.
    assert peak_bytes(lambda: ours(inputs, inputs[0])) < 7 * inputs[0].nbytes


@pytest.mark.gpu
def test_poisoning_reaches_the_ops_allocations():
    with new_memory_is_nan():
        assert torch.empty_strided((4,), (1,), device="cuda").isnan().all()
