"""How a sparse mask is stored: a pattern's number for each block, and the patterns as bits.

`blocks` is int32 (..., row blocks, key blocks). `patterns` is int16 (patterns, keys / 16, rows): a
word has a bit for each of 16 keys of one query, as in the kernels' summary of a dense mask. The
first two patterns are those of all hidden and of all open blocks, so every block is read alike.

Past the mask's edges a pattern repeats its last row and key, so they make no block partial.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

WORD = 16
HIDDEN, OPEN, FIRST_PARTIAL = 0, 1, 2
BLOCK_OF_A_DENSE_MASK = (64, 64)  # It is kSparseBlock in csrc/passes/to_sparse.h.
_SCORES_PER_CHUNK = 1 << 22  # A rule may hold several int64 for each score.

Pair = tuple[int, int]  # (rows, keys)
# It takes the leading indices of n blocks, each (n,), their (n, rows) queries and their (n, keys)
# keys. It returns which of those scores are visible, as bool (n, rows, keys).
Rule = Callable[[list[Tensor], Tensor, Tensor], Tensor]


def block_count(length: int, size: int) -> int:
    return (length + size - 1) // size


def block_counts(lengths: Sequence[int], block_size: Pair) -> Pair:
    return block_count(lengths[0], block_size[0]), block_count(lengths[1], block_size[1])


def marked(indices: Tensor, columns: int) -> Tensor:
    """Bool (..., columns): those that each row lists. An index that is no column's marks none."""
    indices = indices.long().where((indices >= 0) & (indices < columns), columns)
    nothing = indices.new_zeros(*indices.shape[:-1], columns + 1, dtype=torch.bool)
    return nothing.scatter(-1, indices, True)[..., :columns]


def block_size_of(patterns: Tensor) -> Pair:
    return patterns.shape[2], patterns.shape[1] * WORD


def _bit_of_each_key(device: torch.device) -> Tensor:
    return 1 << torch.arange(WORD, dtype=torch.int16, device=device)


def of_whole_blocks(keep: Tensor, block_size: Pair) -> tuple[Tensor, Tensor]:
    """Nothing comes from the host or goes to it, so a CUDA graph can hold this."""
    words = torch.arange(0, -2, -1, dtype=torch.int16, device=keep.device)
    patterns = words[:, None, None].repeat(1, block_size[1] // WORD, block_size[0])
    return keep.to(torch.int32, memory_format=torch.contiguous_format), patterns


def of_rule(
    is_open: Tensor, may_be_partial: Tensor, block_size: Pair, lengths: Pair, rule: Rule
) -> tuple[Tensor, Tensor]:
    """Asks `rule` about the blocks that may be partial, and keeps the bits of those that are."""
    blocks, uniform = of_whole_blocks(is_open, block_size)
    patterns, count = [uniform], FIRST_PARTIAL
    bits = _bit_of_each_key(blocks.device)
    places = may_be_partial.nonzero()
    per_chunk = max(_SCORES_PER_CHUNK // (block_size[0] * block_size[1]), 1)
    for first in range(0, len(places), per_chunk):
        place = places[first : first + per_chunk].unbind(1)
        queries, keys = (
            (index[:, None] * size + torch.arange(size, device=bits.device)).clamp(max=length - 1)
            for index, size, length in zip(place[-2:], block_size, lengths, strict=True)
        )
        visible = rule(list(place[:-2]), queries, keys)
        words = (visible.unflatten(2, (-1, WORD)) * bits).sum(3, dtype=torch.int16).mT
        is_kept, has_hidden = ((words != pattern).flatten(1).any(1) for pattern in uniform)
        is_partial = is_kept & has_hidden
        blocks[place] = torch.where(is_partial, count - 1 + is_partial.cumsum(0), is_kept).int()
        patterns.append(words[is_partial])
        count += len(patterns[-1])
    return blocks, torch.cat(patterns)


def _by_blocks(reduce: Callable[..., Tensor], mask: Tensor, block_size: Pair) -> Tensor:
    """The last block of a dim is reduced by itself, because padding would copy the mask."""
    for size in reversed(block_size):
        count = mask.shape[-1] // size
        parts = [reduce(mask[..., : count * size].unflatten(-1, (count, size)), -1)]
        if mask.shape[-1] % size:
            parts.append(reduce(mask[..., count * size :], -1, keepdim=True))
        mask = torch.cat(parts, -1).mT
    return mask


def of_dense(mask: Tensor) -> tuple[Tensor, Tensor]:
    block_size = BLOCK_OF_A_DENSE_MASK

    def rule(leading: list[Tensor], queries: Tensor, keys: Tensor) -> Tensor:
        return mask[(*(x[:, None, None] for x in leading), queries[:, :, None], keys[:, None])]

    is_kept, is_open = (_by_blocks(reduce, mask, block_size) for reduce in (torch.any, torch.all))
    return of_rule(is_open, is_kept & ~is_open, block_size, (mask.shape[-2], mask.shape[-1]), rule)


def to_dense(blocks: Tensor, patterns: Tensor, lengths: Pair) -> Tensor:
    """A single row or column of blocks repeats, if the lengths take more."""
    blocks = blocks.expand(*blocks.shape[:-2], *block_counts(lengths, block_size_of(patterns)))
    visible = (patterns.mT[..., None] & _bit_of_each_key(blocks.device)).flatten(2) != 0
    queries, rows = torch.arange(lengths[0], device=blocks.device), patterns.shape[2]
    row_of_pattern = (blocks.long() * rows)[..., queries // rows, :] + queries[:, None] % rows
    return visible.flatten(0, 1)[row_of_pattern].flatten(-2)[..., : lengths[1]]
