"""Calls that would leave most of the card idle: few K/V heads, few keys, few queries, held SMs."""

import pytest
import torch
from support import VARIANTS, assert_accurate, only, operands, ours, patchy_mask, required_options
from variants import plain_mask

import cute_attn

pytestmark = pytest.mark.gpu

KERNELS = (
    "sm80_backward",
    "sm80_small_backward",
    "sm80_fp32_backward",
    "sm90_backward",
    "sm90_backward_pair",
    "sm90_backward_wide",
    "sm90_backward_deferred",
)
SPLITTING = [
    pytest.param(x, id=x["name"])
    for x in VARIANTS
    if x["kernel"] in KERNELS and not x["whole_heads"] and not plain_mask(x)
]
ADDING_IN_ORDER = [
    x
    for x in SPLITTING
    if (x.values[0]["general"] or "ordered" in x.values[0]["features"])
    and not x.values[0]["all_keys"]
]


def inputs_for(variant, batch, heads, kv_heads, queries, keys):
    keys = min(keys, variant["keys"]) if variant["all_keys"] else keys
    return operands(
        "cuda",
        batch,
        heads,
        queries,
        variant["dim"] - 8,
        keys,
        variant["dim_v"] - 16,
        kv_heads,
        torch.float32 if variant["fp32"] else torch.bfloat16,
    )


def assert_reproducible(inputs, **options):
    first = assert_accurate(inputs, deterministic=True, **options)
    grad_out = torch.randn_like(first[0])
    first = ours(inputs, grad_out, deterministic=True, **options)
    for _ in range(3):
        assert all(map(torch.equal, first, ours(inputs, grad_out, deterministic=True, **options)))


@pytest.mark.parametrize(
    ("sizes", "band"),
    [
        pytest.param((1, 14, 2, 700, 700), {"is_causal": True}, id="group"),
        pytest.param((2, 2, 2, 5000, 77), {}, id="queries", marks=pytest.mark.sanitize),
        pytest.param((1, 6, 1, 3000, 200), {"window": (2800, 0)}, id="both"),
    ],
)
@pytest.mark.parametrize("variant", SPLITTING)
def test_split_walks(variant, sizes, band):
    inputs = inputs_for(variant, *sizes)
    options = band | required_options(variant, inputs) | {"enable_gqa": True}
    ordered = "ordered" in variant["features"]
    with only(variant):
        assert cute_attn.explain(*inputs, deterministic=ordered, **options).backward.splits > 1
        if not ordered:
            assert_accurate(inputs, **options)
        if variant["general"]:
            assert_accurate(inputs, dropout_p=0.2, **options)
            options["attn_mask"] = patchy_mask((sizes[1], sizes[3], inputs[1].shape[2]), "cuda")
        if variant["general"] or ordered or variant["defers"] or variant["all_keys"]:
            assert_reproducible(inputs, **options)


@pytest.mark.parametrize(
    "sizes", [(1, 3, 3, 100, 9000), (5, 8, 8, 1100, 1100)], ids=["copies", "staggered"]
)
@pytest.mark.parametrize("variant", ADDING_IN_ORDER)
def test_deterministic_over_many_tiles_of_keys(variant, sizes):
    inputs = inputs_for(variant, *sizes)
    with only(variant):
        assert_reproducible(inputs, is_causal=True, causal_align="bottom_right")
        if variant["general"]:
            assert_reproducible(inputs, attn_mask=patchy_mask(sizes[3:], "cuda"))


def test_a_stream_keeps_its_tile_counter_beside_a_graph(gpu):
    """Eager launches leave their stream's counter at 0, and a graph has one of its own."""
    inputs = operands(gpu, 4, 16, 1500, 64)
    expected = cute_attn.sdpa(*inputs, is_causal=True)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        replayed = cute_attn.sdpa(*inputs, is_causal=True)
    for _ in range(10):
        graph.replay()
        with torch.cuda.stream(stream):
            eager = cute_attn.sdpa(*inputs, is_causal=True)
        torch.cuda.synchronize()
        assert replayed.equal(expected) and eager.equal(expected)
