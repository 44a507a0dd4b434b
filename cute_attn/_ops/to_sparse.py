"""The op that stores a bool mask by blocks, without waiting for the GPU."""

import math
from typing import Any

import torch
from torch import Tensor

from cute_attn._ops.registration import complete_for_inference
from cute_attn._reference import sparse
from cute_attn._sparse import layout

TO_SPARSE = torch.ops.cute_attn.to_sparse.default


def _fake(mask: Tensor) -> tuple[Tensor, Tensor]:
    rows, keys = layout.BLOCK_OF_A_DENSE_MASK
    counts = layout.block_counts(mask.shape[1:], (rows, keys))
    blocks = mask.new_empty((mask.shape[0], *counts), dtype=torch.int32)
    count = layout.FIRST_PARTIAL + blocks.numel()
    return blocks, mask.new_empty((count, keys // layout.WORD, rows), dtype=torch.int16)


def _over_samples(info: Any, dims: tuple[int], mask: Tensor) -> tuple[Any, Any]:
    """The samples share one set of patterns, so that attention can run them as one batch."""
    mask = mask.movedim(dims[0], 0)
    blocks, patterns = TO_SPARSE(mask.flatten(0, 1))
    return (blocks.unflatten(0, mask.shape[:2]), patterns), (0, None)


def to_sparse(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The blocks and patterns of a mask of any rank."""
    *leading, queries, keys = torch.atleast_2d(mask).shape
    blocks, patterns = TO_SPARSE(mask.reshape(math.prod(leading), queries, keys))
    return blocks.view((*leading, *blocks.shape[1:])), patterns


complete_for_inference(TO_SPARSE, _fake, sparse.to_sparse)
torch.library.register_vmap(TO_SPARSE, _over_samples)
