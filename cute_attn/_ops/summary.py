"""The op that reads a dense mask once, for a forward and its backward."""

import math
from typing import Any

import torch
from torch import Tensor

from cute_attn import _torch
from cute_attn._call import Call
from cute_attn._ops.registration import complete_for_inference
from cute_attn._sparse.layout import block_count

SUMMARIZE = torch.ops.cute_attn.summarize.default
_FEW_KEYS = 256  # With so few, another op would cost the host more than it saves the GPU.
# Plans of such calls visit all tiles of an additive mask, and so need no summary.
_FEW_KEYS_OF_SMALL_CALLS, _FEW_PRODUCTS = 512, 2e9


def _fake(*arguments: Any) -> Tensor:
    """As `summary_bytes` in csrc/passes/summarize.cpp counts."""
    mask = Call(*arguments).mask
    assert mask is not None
    sizes = zip(mask.shape, mask.stride(), (1, 1, 32, 16), strict=True)
    cells = math.prod(block_count(size, cell) if stride else 1 for size, stride, cell in sizes)
    return mask.new_empty(36 * cells + 2048, dtype=torch.int16)


def _is_small(query: Tensor, mask: Tensor) -> bool:
    keys = mask.shape[3]
    if mask.is_floating_point() and query.numel() * keys < _FEW_PRODUCTS:
        return keys <= _FEW_KEYS_OF_SMALL_CALLS
    return keys <= _FEW_KEYS


def with_summary(call: Call) -> Call:
    """Kernels read a key mask as it is, and `vmap` would make another mask of this one.

    A stored program may run with no backward, or on a mask of other strides. A compiled one
    must not depend on the number of keys.
    """
    mask = call.mask
    if (
        mask is None
        or mask.shape[2] == 1
        or mask.stride(2) == 0
        or not (torch.is_grad_enabled() and any(x.requires_grad for x in (*call[:3], mask)))
        or _torch.is_transformed()
        or _torch.is_exporting()
        or _torch.is_jit_tracing()
        or (not torch.compiler.is_compiling() and _is_small(call.query, mask))
    ):
        return call
    return call._replace(summary=SUMMARIZE(*call))


# The CPU version of attention reads the mask itself, so its summary is blank.
complete_for_inference(SUMMARIZE, _fake, lambda *arguments: _fake(*arguments).zero_())
