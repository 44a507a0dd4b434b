"""The masks of the listed workloads, as rules over (batch entry, query, key), or as random blocks.

A name such as `padding:-10000` stands for the additive mask of 0 and that fill; `min` is finfo.min.
One such as `scattered+bias` stands for that mask with a learned bias beside it.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_attn import SparseMask

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]

BLOCK_SIZES = {"blocks": 128, "small_blocks": 64}


class Sizes(NamedTuple):
    batch: int
    heads: int
    length: int


def _uniform(*shape: int, device: str) -> Tensor:
    """The same numbers on every device."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)


def _padding(sizes: Sizes, device: str) -> Rule:
    lengths = torch.linspace(sizes.length / 4, sizes.length, sizes.batch, device=device).long()
    return lambda b, i, j: j < lengths[b]


def _scattered(sizes: Sizes, device: str) -> Rule:
    """A key mask that leaves no tile to skip."""
    visible = _uniform(sizes.batch, sizes.length, device=device) < 0.9
    return lambda b, i, j: visible[b, j]


def _causal_padding(sizes: Sizes, device: str) -> Rule:
    padding = _padding(sizes, device)
    return lambda b, i, j: padding(b, i, j) & (j <= i)


def _documents(sizes: Sizes, device: str) -> Rule:
    cuts = 37 + sizes.length // 16 * torch.tensor([1, 3, 4, 8, 9, 11, 14], device=device)
    document = torch.bucketize(torch.arange(sizes.length, device=device), cuts, right=True)
    return lambda b, i, j: (document[i] == document[j]) & (j <= i)


def _window(sizes: Sizes, device: str) -> Rule:
    return lambda b, i, j: (j <= i) & (i - j < 1024)


def _neighbours(sizes: Sizes, device: str) -> Rule:
    """Each pixel of a square image sees the 17 x 17 around it."""
    side = math.isqrt(sizes.length)
    return lambda b, i, j: (abs(i // side - j // side) <= 8) & (abs(i % side - j % side) <= 8)


def _prefix(sizes: Sizes, device: str) -> Rule:
    lengths = torch.linspace(sizes.length / 8, sizes.length / 2, sizes.batch, device=device).long()
    return lambda b, i, j: (j <= i) | (j < lengths[b])


def _kept_blocks(block: int, sizes: Sizes, device: str) -> Tensor:
    """Each row of blocks of each head keeps a random eighth."""
    count = sizes.length // block
    return _uniform(1, sizes.heads, count, count, device=device).argsort(-1) < count // 8


RULES = {
    "padding": _padding,
    "scattered": _scattered,
    "causal_padding": _causal_padding,
    "documents": _documents,
    "window": _window,
    "neighbours": _neighbours,
    "prefix": _prefix,
}


def rule_name(name: str) -> str:
    return name.removesuffix("+bias").partition(":")[0]


def _visible(name: str, sizes: Sizes, device: str, queries: slice = slice(None)) -> Tensor:
    entries, positions = (torch.arange(size, device=device) for size in (sizes.batch, sizes.length))
    if block := BLOCK_SIZES.get(name):
        rows = _kept_blocks(block, sizes, device)[:, :, positions[queries] // block]
        return rows.repeat_interleave(block, 3).expand(sizes.batch, -1, -1, -1)
    rule = RULES[rule_name(name)](sizes, device)
    mask = rule(entries[:, None, None, None], positions[queries, None], positions)
    return mask.expand(sizes.batch, 1, -1, -1)


def dense(name: str, sizes: Sizes, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """As users pass it: (batch, heads or 1, queries or 1, keys), with no stride of 0."""
    mask = _visible(name, sizes, device)
    if fill := name.partition(":")[2]:
        filling = torch.finfo(dtype).min if fill == "min" else float(fill)
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, filling)
    return mask.contiguous()


def sparse(name: str, sizes: Sizes, device: str) -> SparseMask:
    if block := BLOCK_SIZES.get(name):
        return SparseMask.from_blocks(_kept_blocks(block, sizes, device), block)
    return SparseMask.from_dense(_visible(name, sizes, device))


def for_flex(name: str, sizes: Sizes, device: str) -> Any:
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    if block := BLOCK_SIZES.get(name):
        keep = _kept_blocks(block, sizes, device)
        full = keep.sum(-1).int(), keep.argsort(dim=-1, descending=True, stable=True).int()
        no_partial = torch.zeros_like(full[0]), torch.zeros_like(full[1])
        return BlockMask.from_kv_blocks(*no_partial, *full, block)
    rule = RULES[rule_name(name)](sizes, device)
    return create_block_mask(
        lambda b, h, i, j: rule(b, i, j), sizes.batch, None, sizes.length, sizes.length, device
    )


@cache
def visible_share(name: str, sizes: Sizes) -> float:
    """All heads have the same share. A few queries at a time keep the memory small."""
    visible = 0.0
    for first in range(0, sizes.length, 1024):
        last = min(first + 1024, sizes.length)
        mask = _visible(name, sizes._replace(heads=1), "cpu", slice(first, last))
        visible += int(mask.count_nonzero()) / mask.numel() * (last - first)
    return visible / sizes.length
