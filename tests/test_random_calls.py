"""Seeded draws of shapes, strides, masks and options together."""

import random

import pytest
import torch
from support import HALVES, additive, assert_accurate, operands, patchy_mask


def restrided(draw, tensor):
    """The same values in a random order of dims, with random padding and alignment."""
    order = draw.sample(range(4), 4) if draw.random() < 0.2 else [*draw.sample(range(3), 3), 3]
    padding = draw.choice([0, 0, 8, 3])
    sizes = (*tensor.shape[:3], tensor.shape[3] + padding)
    storage = torch.empty_permuted(sizes, order, dtype=tensor.dtype, device=tensor.device)
    return storage[..., padding:].copy_(tensor)


def random_mask(draw, scores, dtype, device):
    visible = patchy_mask([draw.choice([1, size, size]) for size in scores], device)
    kind = draw.choice(["bool", "zeros", "bias"])
    if kind == "bool":
        return restrided(draw, visible)
    mask = additive(visible, draw.choice([dtype, torch.float32]))
    mask = restrided(draw, mask + torch.randn_like(mask) * (kind == "bias"))
    # A mask that is constant along the keys has no gradient to speak of.
    return mask.requires_grad_(kind == "bias" and mask.shape[3] > 1)


def check_random_call(seed, device, longest):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group = draw.randint(1, 3), draw.randint(1, 3), draw.choice([1, 1, 2, 4])
    heads, dtype = kv_heads * group, draw.choice([*HALVES, *HALVES, torch.float32])
    queries, keys = (draw.randint(1, draw.choice([70, longest, longest])) for _ in range(2))
    dim = draw.choice([draw.randint(1, 256), draw.randint(257, 1024), 32, 64, 128])
    dim_v = draw.choice([dim, dim, draw.randint(1, 256)])
    inputs = operands(device, batch, heads, queries, dim, keys, dim_v, kv_heads, dtype)
    choices = {
        "attn_mask": random_mask(draw, (batch, heads, queries, keys), dtype, device),
        "is_causal": True,
        "causal_align": "bottom_right",
        "window": tuple(draw.choice([None, draw.randint(0, longest // 2)]) for _ in range(2)),
        "scale": draw.uniform(-1, 1.5) * dim**-0.5,
        "softcap": draw.uniform(1, 30),
        "alibi_slopes": torch.rand(batch, heads, device=device) / 20,
        # The error of a single number is no sample.
        "sinks": torch.randn(heads, device=device, requires_grad=heads > 1),
        # With one key the true dQ and dK vanish, and only the output's rounding is left.
        "dropout_p": draw.uniform(0.01, 0.6) * (keys > 1),
        "with_lse": True,
        "deterministic": True,
    }
    options = {name: x for name, x in choices.items() if draw.random() < 0.4}
    assert_accurate([restrided(draw, x) for x in inputs], enable_gqa=True, **options)


@pytest.mark.parametrize("seed", range(40))
def test_on_cpu(seed):
    check_random_call(seed, "cpu", 90)


@pytest.mark.parametrize("seed", range(80))
def test_on_gpu(any_card, seed):
    check_random_call(seed, any_card, 900)
