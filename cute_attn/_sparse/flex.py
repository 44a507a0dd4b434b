"""Reads torch's `BlockMask`."""

from typing import Any

import torch
from torch import Tensor

from cute_attn._errors import UnsupportedError
from cute_attn._sparse import layout


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Which blocks the rows list. What follows a row's count is arbitrary."""
    counted = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    return layout.marked(indices.where(counted, -1), columns)


def _block_size(block_mask: Any) -> layout.Pair:
    """A block that holds a whole dim shrinks to it: FlexAttention's default one has 2^30 rows."""
    rows, keys = (
        size if size < length else max(layout.block_count(length, layout.WORD), 1) * layout.WORD
        for size, length in zip(block_mask.BLOCK_SIZE, block_mask.seq_lengths, strict=True)
    )
    if rows % layout.WORD or keys % layout.WORD:
        raise UnsupportedError(
            f"cute_attn: block_mask has blocks of {block_mask.BLOCK_SIZE}; "
            f"multiples of {layout.WORD} are accepted"
        )
    return rows, keys


def read(block_mask: Any) -> tuple[Tensor, Tensor, layout.Pair]:
    """Its blocks, patterns and lengths."""
    from torch.nn.attention import flex_attention  # The import takes seconds.

    if not isinstance(block_mask, flex_attention.BlockMask):
        kind = type(block_mask).__name__
        raise TypeError(f"cute_attn: block_mask must be a BlockMask, not {kind}")
    block_size, lengths = _block_size(block_mask), block_mask.seq_lengths
    row_count, columns = layout.block_counts(lengths, block_size)
    counts = block_mask.kv_num_blocks
    if counts.dim() > 3 or counts.shape[-1] != row_count:
        raise ValueError(
            f"cute_attn: block_mask has {tuple(counts.shape)} rows of blocks, which is not "
            f"(batch, heads, row blocks) for {lengths[0]} queries in blocks of {block_size[0]}"
        )
    may_be_partial = _listed(counts, block_mask.kv_indices, columns)
    is_open = torch.zeros_like(may_be_partial)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        is_open = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
    shape = torch.broadcast_shapes(is_open.shape, may_be_partial.shape, (1, 1, 1, 1))
    is_open, may_be_partial = is_open.expand(shape), may_be_partial.expand(shape)

    def rule(leading: list[Tensor], rows: Tensor, keys: Tensor) -> Tensor:
        # The blocks take the place of the batch, over which torch maps a mask_mod.
        def in_block(n: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Any:
            return block_mask.mask_mod(leading[0][n], leading[1][n], rows[n, i], keys[n, j])

        visible = flex_attention.create_mask(in_block, len(rows), 1, *block_size, rows.device)
        return visible[:, 0].bool()

    blocks, patterns = layout.of_rule(is_open, may_be_partial, block_size, lengths, rule)
    return blocks, patterns, (lengths[0], lengths[1])
