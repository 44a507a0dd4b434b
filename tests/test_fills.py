"""Masks of 0 and a large negative fill, whose tiles are skipped where that changes no result."""

import pytest
import torch
from support import HALVES, assert_accurate, judged, named_results, operands

from cute_attn import accuracy

FILLS = ["min", -1e9, -10000.0]
BATCH, HEADS, LENGTH = 4, 6, 2100  # The call is large enough for the plan to skip fills.


def inputs_of(device, dtype=torch.bfloat16):
    return operands(device, BATCH, HEADS, LENGTH, 64, kv_heads=HEADS, dtype=dtype)


def filled(visible, fill, dtype):
    lowest = torch.finfo(dtype).min
    filling = lowest if fill == "min" else max(fill, lowest)
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, filling)


def padding(device, side):
    keys = torch.arange(LENGTH, device=device)
    lengths = torch.tensor([300, 1, 777, LENGTH], device=device)[:, None, None, None]
    return keys < lengths if side == "right" else keys >= LENGTH - lengths


def causal(device):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).tril()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("is_square", [False, True])
def test_filled_tiles_are_skipped(gpu, dtype, fill, is_square):
    """NaN in values that only filled tiles hold shows whether a kernel has read them."""
    inputs = inputs_of(gpu, dtype)
    mask = filled(padding(gpu, "right") & (causal(gpu) if is_square else True), fill, dtype)
    misses = [x for x in accuracy.errors(*judged(inputs, attn_mask=mask)) if not x.ok]
    if (
        misses
        and dtype == torch.float32
        and all(x.name in ("dQ", "dK") and x.measured < 5 * x.allowed for x in misses)
    ):
        pytest.xfail("docs/api.md lists this miss, in the batch entry that has a single key")
    assert not misses
    if dtype != torch.float32:
        inputs[2][:2, :, 512:] = torch.nan
        assert all(
            x.isfinite().all() for x in named_results(inputs, inputs[0], attn_mask=mask).values()
        )


@pytest.mark.parametrize("fill", FILLS)
def test_a_wholly_filled_row_sees_all_keys(gpu, fill):
    inputs = inputs_of(gpu)
    mask = filled(padding(gpu, "left") & causal(gpu), fill, torch.bfloat16)
    found = named_results(inputs, None, attn_mask=mask)["out"]
    # Slopes of 0 change no score, but keep the plan from skipping fills.
    slopes = torch.zeros(HEADS, device=gpu)
    expected = named_results(inputs, None, attn_mask=mask, alibi_slopes=slopes)["out"]
    torch.testing.assert_close(found, expected, atol=2**-8, rtol=2**-7)
    if fill == "min":
        torch.testing.assert_close(found[0, :, 0], inputs[2][0].mean(1), atol=2**-10, rtol=2**-7)


def test_a_row_whose_band_holds_only_fills(gpu):
    inputs = inputs_of(gpu)
    for visible in (padding(gpu, "left"), padding(gpu, "left").repeat(1, 1, LENGTH, 1)):
        mask = filled(visible, -10000.0, torch.float32)
        assert_accurate(inputs, attn_mask=mask, is_causal=True)


@pytest.mark.parametrize("way", ["climbs", "sinks"])
def test_scores_that_outweigh_the_fill(gpu, way):
    """One filled key's score rises by 12800, or those of all visible keys fall by as much."""
    query, key, _ = inputs = inputs_of(gpu)
    query[..., 0], key[..., 0] = 0, 0
    query[0, 5, 700, 0] = 320
    if way == "climbs":
        key[0, 5, 1000, 0] = 320
    else:
        key[0, 5, :300, 0] = -320
    mask = filled(padding(gpu, "right"), -10000.0, torch.float32)
    found = named_results(inputs, None, attn_mask=mask)["out"][0, 5, 700]
    query, key, value = (x[0, 5].double() for x in inputs)
    expected = (key @ query[700] / 8 + mask[0, 0, 0]).softmax(-1) @ value
    torch.testing.assert_close(found.double(), expected, atol=2**-8, rtol=2**-7)
