"""The ops on K/V caches: they append, and then run `dense` on each sequence's rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_attn._call import (
    FP8,
    OPEN,
    Cache,
    CacheOptions,
    Call,
    split_cached,
    split_paged,
    working_dtype,
)
from cute_attn._reference import dense
from cute_attn._reference.ragged import of_sequence, results_of_no_key, spans


class _Sequence(NamedTuple):
    """Where a sequence is in the tensors that are no cache."""

    entry: int
    queries: slice
    new_keys: slice


class _Store:
    """The cache of keys, or that of values. Rows go in and out as (heads, rows, dim)."""

    def __init__(self, tensor: Tensor, cache: Cache, descale: Tensor | None) -> None:
        self.tensor, self.descale = tensor, descale
        self.pages = torch.arange(len(tensor))[:, None] if cache.pages is None else cache.pages
        self.capacity = self.pages.shape[1] * tensor.shape[2] if len(tensor) else 0

    def _places(self, index: int, rows: range) -> tuple[Tensor, Tensor, Tensor]:
        """Which of these rows are on a page that exists, and where."""
        page_size = max(self.tensor.shape[2], 1)
        row = torch.arange(rows.start, max(min(rows.stop, self.capacity), rows.start))
        page = self.pages[index, row // page_size]
        (kept,) = ((page >= 0) & (page < len(self.tensor))).nonzero(as_tuple=True)
        return kept, page[kept], row[kept] % page_size

    def write(self, index: int, start: int, fresh: Tensor) -> None:
        kept, page, row = self._places(index, range(start, start + fresh.shape[1]))
        if self.descale is not None:
            fresh = fresh / self.descale[index, :, None, None]
        if self.tensor.dtype == FP8:
            largest = torch.finfo(self.tensor.dtype).max
            fresh = fresh.clamp(-largest, largest)
        self.tensor[page, :, row] = fresh.transpose(0, 1)[kept].to(self.tensor.dtype)

    def read(self, index: int, rows: range, dtype: torch.dtype) -> Tensor:
        kept, page, row = self._places(index, rows)
        found = torch.zeros(len(rows), self.tensor.shape[1], self.tensor.shape[3], dtype=dtype)
        found[kept] = self.tensor[page, :, row].to(dtype)
        return found.transpose(0, 1) * (
            1 if self.descale is None else self.descale[index, :, None, None]
        )


def _rotated(rows: Tensor, positions: Tensor, options: CacheOptions) -> Tensor:
    if options.rotary_cos is None or options.rotary_sin is None:
        return rows
    length, pairs = options.rotary_cos.shape
    cos, sin = (
        table[positions.clamp(max=length - 1)].to(working_dtype(rows))
        for table in (options.rotary_cos, options.rotary_sin)
    )
    axis, shape = (-1, (pairs, 2)) if options.rotary_interleaved else (-2, (2, pairs))
    x, y = rows[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([x * cos - y * sin, x * sin + y * cos], axis)
    return torch.cat([turned.flatten(-2).to(rows.dtype), rows[..., 2 * pairs :]], -1)


def _draft_mask(drafts: Tensor, keys: int) -> Tensor:
    """All queries see the keys before the new tokens."""
    older = torch.ones(len(drafts), keys, dtype=torch.bool)
    return torch.cat([older, drafts[:, : len(drafts)]], dim=1)[None, None, :, len(drafts) :]


def _attend(
    sequences: list[_Sequence],
    cache: Cache,
    call: Call,
    options: CacheOptions,
    drafts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    keys = _Store(call.key, cache, options.key_descale)
    values = _Store(call.value, cache, options.value_descale)
    starts = cache.counts.clamp(0, keys.capacity).tolist()
    ends = list(starts)
    for index, (entry, _, new_keys) in enumerate(sequences):
        if cache.new_key is not None and cache.new_value is not None:
            start, fresh = starts[index], cache.new_key[entry, :, new_keys]
            values.write(index, start, cache.new_value[entry, :, new_keys])
            keys.write(index, start, _rotated(fresh, start + torch.arange(fresh.shape[1]), options))
            ends[index] = min(start + fresh.shape[1], keys.capacity)

    if options.score_descale is not None:
        keys.descale = options.score_descale
    out, lse = results_of_no_key(call)
    for index, (entry, queries, _) in enumerate(sequences):
        query = call.query[entry, :, queries]
        steps = torch.arange(query.shape[1]) * (call.left != OPEN or call.right != OPEN)
        query = _rotated(query, starts[index] + steps, options)
        first = 0 if options.left_padding is None else max(int(options.left_padding[index]), 0)
        if call.left != OPEN:  # Keys before every query's window are not read.
            first = max(first, ends[index] - query.shape[1] - call.left)
        rows = range(first, ends[index])
        key, value = (store.read(index, rows, working_dtype(query)) for store in (keys, values))
        sequence = of_sequence(call, index, query[None], key[None], value[None])
        if drafts is not None:
            sequence = sequence._replace(mask=_draft_mask(drafts[queries], len(rows)))
        out[entry, None, :, queries], lse[entry, None, :, queries] = dense.forward(*sequence)
    return out, lse


def cached(*arguments: Any) -> tuple[Tensor, Tensor]:
    cache, call, options = split_cached(arguments)
    sequences = [_Sequence(entry, slice(None), slice(None)) for entry in range(len(cache.counts))]
    return _attend(sequences, cache, call, options)


def paged(*arguments: Any) -> Tensor:
    packed, cache, call, options = split_paged(arguments)
    tokens = spans(packed.offsets, packed.longest, call.query.shape[2])
    out, lse = _attend([_Sequence(0, x, x) for x in tokens], cache, call, options, packed.drafts)
    packed.out.copy_(out)
    return lse
