"""Which calls `precision="8bit"` goes with."""

from typing import Any

import torch
from torch import Tensor

from cute_attn._api import arguments
from cute_attn._api.options import Options, is_causal_bias
from cute_attn._errors import UnsupportedError


def check_name(precision: Any) -> None:
    if precision is not None and precision != "8bit":
        raise ValueError(f"cute_attn: precision is {precision!r}; '8bit' and None are accepted")


def refusal_of_8bit(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any, options: Options
) -> str | None:
    """It depends on neither the card nor the sizes, so a call that passes here does so anywhere."""
    if name := arguments.needing_gradient({"query": query, "key": key, "value": value}):
        return f"precision='8bit' is for inference, but {name} requires a gradient"
    if arguments.has_tangents(query, key, value):
        return "precision='8bit' does not go with forward-mode AD"
    is_cast = query.dtype != torch.float64 and arguments.autocast_dtype(query) is not None
    if query.element_size() > 2 and not is_cast:
        return f"precision='8bit' takes float16 and bfloat16, but query is {query.dtype}"
    is_float_mask = (
        isinstance(mask, Tensor) and not is_causal_bias(mask) and mask.is_floating_point()
    )
    unserved = {
        "a float attn_mask": is_float_mask,
        "bias": bias is not None,
        "dropout_p": arguments.real("dropout_p", options.dropout_p) != 0,
        "softcap": options.softcap is not None,
        "alibi_slopes": options.alibi_slopes is not None,
        "sinks": options.sinks is not None,
        "batch_invariant": options.batch_invariant,
    }
    for option, is_given in unserved.items():
        if is_given:
            return f"precision='8bit' does not go with {option}"
    return None


def check_precision(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any, options: Options
) -> None:
    if options.precision is not None:
        check_name(options.precision)
        if reason := refusal_of_8bit(query, key, value, mask, bias, options):
            raise UnsupportedError(f"cute_attn: {reason}")
