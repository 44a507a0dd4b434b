"""Compares tangents and double backwards with float64."""

from functools import partial

import torch
from support import assert_near_exact, dropout_gains, new_memory_is_nan

import cute_attn
from cute_attn import accuracy


def direction_for(inputs, options):
    return [torch.randn_like(x) for x in (*inputs, *map(options.get, accuracy.learned(options)))]


def judged(inputs, with_lse=False, dropout_p=0.0, sparse=None, **options):
    """Our derivatives, the exact ones, and the baseline's.

    We take the `sparse` mask in place of the others' `attn_mask`.
    """
    options["enable_gqa"] = True
    shaped = accuracy.unfused(*inputs, **options).detach()
    derivatives = partial(
        accuracy.derivatives,
        inputs=inputs,
        grad_out=torch.randn_like(shaped),
        direction=direction_for(inputs, options),
        grad_lse=1 + torch.randn_like(shaped[..., 0]) if with_lse else None,
        **options,
    )
    gains, seed = None, int(torch.randint(1 << 30, ()))
    if dropout_p:
        gains = dropout_gains(inputs, dropout_p, seed)
    torch.manual_seed(seed)
    with new_memory_is_nan():
        found = derivatives(
            cute_attn.sdpa, dropout_p=dropout_p, **{"attn_mask": sparse} if sparse else {}
        )
    references = [
        derivatives(accuracy.unfused, dtype=dtype, dropout_gains=gains)
        for dtype in (torch.float64, None)
    ]
    # The output's own accuracy is tested elsewhere.
    return found, *({name: x[name] for name in x if name != "out"} for x in references)


def assert_accurate(*arguments, **options):
    found, exact, baseline = judged(*arguments, **options)
    assert_near_exact(found, exact, baseline)
    return found
