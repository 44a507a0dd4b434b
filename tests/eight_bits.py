"""Runs one 8-bit variant, and compares it with float64."""

import pytest
import torch
from serving import FP8
from support import VARIANTS_OF_8_BITS, new_memory_is_nan, only, operands

import cute_attn
from cute_attn import accuracy


def having(condition=lambda variant: True):
    """The variants that `sdpa` can be made to run."""
    chosen = [x for x in VARIANTS_OF_8_BITS if not x["decodes"] and condition(x)]
    return pytest.mark.parametrize("variant", chosen, ids=[x["name"] for x in chosen])


def is_int8(variant):
    return variant["arithmetic"] == "int8"


def limit(variant):
    """Of the relative error on normal inputs. FP8 inputs are exact, which leaves P's rounding."""
    if variant["family"] == "sm80":
        return 0.015
    return accuracy.LIMIT_OF_8_BITS if is_int8(variant) else 0.03


def inputs_for(variant, queries, keys, batch=2, heads=4, narrower=0, dtype=torch.bfloat16):
    dim, dim_v = variant["dim"] - narrower, variant["dim_v"] - narrower
    return operands("cuda", batch, heads, queries, dim, keys, dim_v, -(-heads // 2), dtype)


def as_taken(variant, inputs):
    return inputs if is_int8(variant) else [x.to(FP8) for x in inputs]


def forced(variant, inputs, **options):
    """The output and the LSE."""
    with only(variant), new_memory_is_nan():
        return cute_attn.sdpa(
            *as_taken(variant, inputs),
            enable_gqa=True,
            return_lse=True,
            precision="8bit",
            **options,
        )


def exact(inputs, **options):
    wide = [x.double() for x in inputs]
    return accuracy.unfused(*wide, enable_gqa=True, return_lse=True, **options)


def assert_near(found, expected, allowed, lse_allowed=0.06):
    (out, lse), (exact_out, exact_lse) = found, expected
    assert accuracy.relative_error(out, exact_out) <= allowed
    assert not out[exact_lse == -torch.inf].any()
    torch.testing.assert_close(lse.double(), exact_lse, atol=lse_allowed, rtol=1e-5)


def assert_accurate(variant, inputs, sparse=None, **options):
    """We take the `sparse` mask in place of float64's `attn_mask`."""
    found = forced(variant, inputs, **options | ({"attn_mask": sparse} if sparse else {}))
    assert_near(found, exact(as_taken(variant, inputs), **options), limit(variant))
    return found
