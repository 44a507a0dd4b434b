"""Checks `attn_mask` and `bias`, and makes of them the dense and the sparse mask of an op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_attn._api import arguments, shapes
from cute_attn._api.options import is_causal_bias
from cute_attn._call import Sparsity
from cute_attn._ops.to_sparse import to_sparse
from cute_attn._sparse import layout
from cute_attn._sparse.mask import SparseMask


def _checked(name: str, tensor: Tensor, query: Tensor, may_be_bool: bool = True) -> Tensor:
    """The tensor after autocast. Raises unless its device and dtype go with query's."""
    arguments.require_tensor(name, tensor, query)
    if (lowered := arguments.autocast_dtype(query)) is not None:
        tensor = arguments.autocast(tensor, lowered)
    dtype = tensor.dtype
    if not (dtype in (torch.float32, query.dtype) or (may_be_bool and dtype == torch.bool)):
        accepted = f"{'bool, ' * may_be_bool}float32 and query's {query.dtype} are accepted"
        raise TypeError(f"cute_attn: {name} is {dtype}; {accepted}")
    return tensor


def _check_fit(mask: SparseMask, query: Tensor, scores: Sequence[int]) -> None:
    arguments.require_tensor("attn_mask", mask.blocks, query)
    if mask.lengths is not None:
        shapes.check_broadcast("attn_mask", mask.shape, scores)
        return
    shape, counts = mask.blocks.shape, layout.block_counts(scores[-2:], mask.block_size)
    if tuple(shape[-2:]) != counts or not shapes.broadcasts_to(shape[:-2], scores[:-2]):
        raise ValueError(
            f"cute_attn: attn_mask has {tuple(shape)} blocks of {mask.block_size}, "
            f"but the scores' {tuple(scores)} take {(*scores[:-2], *counts)}"
        )


def _broadcastable(name: str, tensor: Tensor, scores: Sequence[int]) -> Tensor:
    shapes.check_broadcast(name, tensor.shape, scores)
    return shapes.unexpanded(tensor)


def for_ops(
    mask: Any, bias: Any, operands: Sequence[Tensor], enable_gqa: bool
) -> tuple[Tensor | None, Sparsity | None]:
    """Both still have the leading dims of the scores."""
    query, key, value = operands
    if mask is not None and not isinstance(mask, SparseMask):
        mask = _checked("attn_mask", mask, query)
        if bias is None:
            return mask, None

    scores = shapes.of_scores(query.shape, key.shape, value.shape, enable_gqa)
    if is_causal_bias(bias):  # It is a float tensor, but its values mean nothing.
        raise TypeError("cute_attn: bias is a CausalBias; pass that as attn_mask")
    if bias is not None:
        bias = _broadcastable("bias", _checked("bias", bias, query, may_be_bool=False), scores)
    if isinstance(mask, SparseMask):
        _check_fit(mask, query, scores)
        return bias, Sparsity(mask.blocks, mask.patterns)
    if mask is None:
        return bias, None
    mask = _broadcastable("attn_mask", mask, scores)
    return (bias, Sparsity(*to_sparse(mask))) if mask.dtype == torch.bool else (mask + bias, None)
