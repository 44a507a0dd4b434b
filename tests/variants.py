"""The variants that `sdpa` can be made to run, and inputs that each of them serves."""

import pytest
import torch
from support import VARIANTS, has_fast_fp64, operands


def with_test_dims(variant):
    """Those that loop over the head dim get one that takes a few steps."""
    if (
        variant["pass"] == "mask_gradient"
        and variant["dim"] > 128
        and variant["arithmetic"] != "bf16x3"
    ):
        return variant | {"dim": 72, "dim_v": 40}
    if variant["decodes"] and not variant["fp32"]:
        return variant
    return variant | {"dim": 328, "dim_v": 280} if variant["dim"] > 256 else variant


OF_SDPA = [
    pytest.param(with_test_dims(x), id=x["name"])
    for x in VARIANTS
    if x["kernel"] not in ("sm80_short_backward", "sm90_latent_decode")
    and "only_fp8" not in x["features"]
]


def plain_mask(variant):
    """The kind of mask without which a plain variant serves no call, if it has one."""
    return next((x for x in variant["features"] if x in ("key_mask", "bool_mask", "bias")), None)


def tileable_bias(inputs):
    """Its rows start at multiples of 16 bytes."""
    heads, queries, keys = *inputs[0].shape[1:3], inputs[1].shape[2]
    padded = torch.randn(heads, queries, keys + -keys % 8, device="cuda", dtype=inputs[0].dtype)
    return padded[..., :keys].requires_grad_()


def inputs_for(variant, heads, queries, keys, dtype=torch.bfloat16, narrower=0):
    if variant["all_keys"] or (variant["whole_heads"] and plain_mask(variant)):
        keys = min(keys, variant["keys"])
    if plain_mask(variant) in ("bool_mask", "bias"):  # A single query's mask is a key mask.
        queries = max(queries, 2)
    queries = min(queries, 150) if variant["whole_heads"] and keys > variant["keys"] else queries
    # Where no backward in fp64 is an option, plans take such a forward only if they must.
    is_forced = variant["arithmetic"] == "fp64" and (variant["dim"] > 256 or not has_fast_fp64())
    if is_forced and min(queries, keys) > 16:
        queries, keys = (11, keys) if queries < keys else (queries, 13)
    if variant["arithmetic"] == "bf16x3":  # It leaves shorter calls to fp64.
        queries, keys = max(queries, 17), max(keys, 17)
    dtype = torch.float32 if variant["fp32"] else dtype
    dim, dim_v = variant["dim"] - narrower, variant["dim_v"] - 2 * narrower
    return operands("cuda", 2, heads, queries, dim, keys, dim_v, heads // 2, dtype)
