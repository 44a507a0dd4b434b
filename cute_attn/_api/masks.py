"""Checks `attn_mask` and `bias`, and makes of them the one dense mask that the ops take."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_attn._api import arguments, shapes
from cute_attn._api.options import is_causal_bias
from cute_attn._sparse import layout
from cute_attn._sparse.mask import SparseMask


def checked(name: str, tensor: Tensor, query: Tensor, may_be_bool: bool = True) -> Tensor:
    """The tensor after autocast. Raises unless its device and dtype go with query's."""
    arguments.require_tensor(name, tensor, query)
    if (lowered := arguments.autocast_dtype(query)) is not None:
        tensor = arguments.autocast(tensor, lowered)
    dtype = tensor.dtype
    if not (dtype in (torch.float32, query.dtype) or (may_be_bool and dtype == torch.bool)):
        accepted = f"{'bool, ' * may_be_bool}float32 and query's {query.dtype} are accepted"
        raise TypeError(f"cute_attn: {name} is {dtype}; {accepted}")
    return tensor


def _expanded(mask: SparseMask, query: Tensor, scores: Sequence[int]) -> Tensor:
    arguments.require_tensor("attn_mask", mask.blocks, query)
    if mask.lengths is not None:
        shapes.check_broadcast("attn_mask", mask.shape, scores)
        return mask.to_dense()
    lengths = scores[-2], scores[-1]
    counts = [layout.block_count(*pair) for pair in zip(lengths, mask.block_size, strict=True)]
    shape = mask.blocks.shape
    if list(shape[-2:]) != counts or not shapes.broadcasts_to(shape[:-2], scores[:-2]):
        raise ValueError(
            f"cute_attn: attn_mask has {tuple(shape)} blocks of {mask.block_size}, "
            f"but the scores' {tuple(scores)} take {(*scores[:-2], *counts)}"
        )
    return layout.to_dense(mask.blocks, mask.patterns, lengths)


def _broadcastable(name: str, tensor: Tensor, scores: Sequence[int]) -> Tensor:
    shapes.check_broadcast(name, tensor.shape, scores)
    return shapes.unexpanded(tensor)


def joined(mask: Any, bias: Any, query: Tensor, scores: Sequence[int]) -> Tensor | None:
    """One mask that does what both do, in the shape that they broadcast to together."""
    if is_causal_bias(bias):  # It is a float tensor, but its values mean nothing.
        raise TypeError("cute_attn: bias is a CausalBias; pass that as attn_mask")
    if bias is not None:
        bias = _broadcastable("bias", checked("bias", bias, query, may_be_bool=False), scores)
    dense: Tensor | None = None
    if isinstance(mask, SparseMask):
        dense = _expanded(mask, query, scores)
    elif mask is not None:
        dense = _broadcastable("attn_mask", checked("attn_mask", mask, query), scores)
    if dense is None or bias is None:
        return bias if dense is None else dense
    return torch.where(dense, bias, -math.inf) if dense.dtype == torch.bool else dense + bias
