"""What FP8 tensors stand for."""

import torch
from torch import Tensor


def dequantized(tensor: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`descale` is (..., K/V heads). Either may have a multiple of the other's heads."""
    tensor = tensor.to(dtype)
    if descale is None:
        return tensor
    descale = descale[..., None, None]
    if min(tensor.dim(), descale.dim()) > 2 and 1 not in (tensor.shape[-3], descale.shape[-3]):
        heads = max(tensor.shape[-3], descale.shape[-3])
        tensor, descale = (_with_heads(x, heads) for x in (tensor, descale))
    return (tensor * descale).to(dtype)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    own = tensor.shape[-3]
    return tensor if own == heads else tensor.repeat_interleave(heads // own, dim=-3)
