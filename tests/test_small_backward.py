"""Backwards that do without accumulators, and launches that run beside the ones before them."""

import pytest
import torch
from support import VARIANTS, assert_accurate, only, operands, patchy_mask

import cute_attn

pytestmark = pytest.mark.gpu

GENERAL = [
    pytest.param(x, id=x["name"])
    for x in VARIANTS
    if x["kernel"] in ("sm80_backward", "sm80_small_backward") and x["general"]
]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"dropout_p": 0.2}, id="dropout", marks=pytest.mark.sanitize),
        pytest.param({"is_causal": True, "deterministic": True}, id="causal"),
        pytest.param({"is_causal": True, "causal_align": "bottom_right"}, id="first-blind"),
        pytest.param({"window": (20, 3)}, id="last-blind"),
    ],
)
@pytest.mark.parametrize("variant", GENERAL)
def test_one_tile_holds_all_keys(variant, options):
    dim, keys = variant["dim"] - 8, variant["keys"] - 3
    with only(variant):
        for queries, kv_heads in ((keys, 8), (333, 1)):
            inputs = operands("cuda", 2, 8, queries, dim, keys, kv_heads=kv_heads)
            mask = patchy_mask((2, 1, queries, keys), "cuda")
            assert_accurate(inputs, attn_mask=mask, enable_gqa=True, **options)


@pytest.mark.parametrize(
    ("sizes", "bias"),
    [
        pytest.param((1, 2, 1500, 64, 200), (1, 2, 1500, 200), id="the backward ends last"),
        pytest.param((40, 4, 64, 64, 64), (1, 1, 64, 64), id="partial sums"),
        pytest.param((8, 16, 100, 128, 100), (1, 16, 1, 100), id="summed rows"),
    ],
)
def test_launches_that_overlap_wait_for_what_they_need(sizes, bias):
    """The queue is full, so each launch starts as early as it can, on the last call's scratch."""
    inputs = operands("cuda", *sizes)
    options = {"attn_mask": torch.randn(bias).to(inputs[0]).requires_grad_(), "deterministic": True}
    grad_outs = torch.randn(4, *inputs[0].shape).to(inputs[0])
    expected = [assert_accurate(inputs, x, **options) for x in grad_outs]

    leaves = [*(x.detach().requires_grad_() for x in inputs), options["attn_mask"]]
    out = cute_attn.sdpa(*leaves[:3], **options)
    torch.cuda._sleep(50_000_000)
    found = [torch.autograd.grad(out, leaves, x.clone(), retain_graph=True) for x in grad_outs]
    for grads, (_, *right) in zip(found, expected, strict=True):
        assert all(torch.equal(*pair) for pair in zip(grads, right, strict=True))
