"""Workloads that are one step of an inference engine: their inputs, their check and their caches.

The inputs are packed as (tokens, heads, dim). A contestant deals the keys out to its own kind of
cache in its first call, and later calls read that.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from cute_attn import accuracy
from cute_attn.cli.layouts import Attention
from cute_attn.cli.workloads import PAGE_SIZE, Inputs, Workload

_LATENT_PAGE_SIZE = 64
_DESCALE = 0.5  # That of an FP8 cache.


def _is_latent(workload: Workload) -> bool:
    return workload.dim_v < workload.dim


def inputs(workload: Workload, device: str) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    is_fp8 = workload.dtype == "fp8"
    dtype = workload.torch_dtype
    queries, keys = map(sum, zip(*workload.step_lengths, strict=True))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, generator=generator).to(dtype)

    # Queries that e4m3 holds exactly suit a peer that takes no others with an FP8 cache.
    query = normal(queries, workload.heads, workload.dim).to(torch.bfloat16 if is_fp8 else dtype)
    key = normal(keys, workload.kv_heads, workload.dim)
    value = key[..., : workload.dim_v] if _is_latent(workload) else normal(*key.shape)
    return Inputs(query, key, value, query, {})


class Sample:
    """The last queries of the last K/V head, in the longest sequences and in the first."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._inputs, self._group = inputs, workload.heads // workload.kv_heads
        self._allows_8bit = workload.allows_8bit
        self._descale = _DESCALE if workload.dtype == "fp8" else 1
        lengths = workload.step_lengths
        queries, keys = (
            list(pairwise(accumulate(side, initial=0))) for side in zip(*lengths, strict=True)
        )
        order = range(len(lengths))
        chosen = {*order[:16], *(max(order, key=lambda i: lengths[i][side]) for side in (0, 1))}
        self._rows = [slice(max(queries[i][0], queries[i][1] - 64), queries[i][1]) for i in chosen]
        self._keys = [slice(*keys[i]) for i in chosen]
        self._exact, self._baseline = map(self._unfused, (torch.float64, inputs.query.dtype))

    def _unfused(self, dtype: torch.dtype) -> dict[str, Tensor]:
        query, key, value = self._inputs.leaves
        parts = [
            accuracy.unfused(
                query[rows, -self._group :].transpose(0, 1).to(dtype),
                *(x[keys, -1].to(dtype) * self._descale for x in (key, value)),
                is_causal=True,
                causal_align="bottom_right",
            ).transpose(0, 1)
            for rows, keys in zip(self._rows, self._keys, strict=True)
        ]
        return {"out": torch.cat(parts)}

    def judge(self, attention: Attention, inputs: Inputs) -> list[accuracy.Error]:
        out = attention(*inputs.leaves)
        found = torch.cat([out[rows, -self._group :] for rows in self._rows])
        found += 0 if out.isfinite().all() else torch.nan
        if self._allows_8bit:
            return [accuracy.error_of_8_bits(found, self._exact["out"])]
        return accuracy.errors({"out": found}, self._exact, self._baseline)


def _lengths(workload: Workload, device: torch.device) -> dict[str, Any]:
    queries, keys = zip(*workload.step_lengths, strict=True)
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    lengths: dict[str, Any] = {
        "cu_seqlens_q": ints([0, *accumulate(queries)]),
        "cache_seqlens": ints(keys),
        "max_seqlen_q": max(queries),
    }
    if workload.dtype == "fp8":
        descale = torch.full((workload.batch, workload.kv_heads), _DESCALE, device=device)
        lengths |= {"k_descale": descale, "v_descale": descale}
    return lengths


def _dealt(
    workload: Workload, key: Tensor, value: Tensor, table: Tensor, size: int
) -> list[Tensor]:
    """Caches of (pages, size, K/V heads, dim), for this block table."""
    pages = int(table.max()) + 1
    counts = torch.tensor([keys for _, keys in workload.step_lengths], device=key.device)
    sequence = torch.repeat_interleave(counts)
    row = torch.arange(len(key), device=key.device) - (counts.cumsum(0) - counts)[sequence]
    caches = []
    for tensor in (key,) if _is_latent(workload) else (key, value):
        bits = tensor.view(torch.uint8)
        pool = bits.new_zeros(pages, size, *bits.shape[1:])
        pool[table[sequence, row // size], row % size] = bits
        caches.append(pool.view(tensor.dtype))
    return [caches[0], caches[-1][..., : workload.dim_v]]


def paged(workload: Workload, paged_sdpa: Attention) -> Attention:
    """The pages are shuffled."""
    size = _LATENT_PAGE_SIZE if _is_latent(workload) else PAGE_SIZE

    @cache
    def prepared(query: Tensor, key: Tensor, value: Tensor) -> Callable[[], Tensor]:
        lengths = _lengths(workload, key.device)
        columns = torch.arange(0, workload.seq_k, size, device=key.device)
        is_used = columns < lengths["cache_seqlens"][:, None]
        table = torch.full_like(is_used, -1, dtype=torch.int32)
        table[is_used] = torch.randperm(int(is_used.sum()), device=key.device).int()
        caches = _dealt(workload, key, value, table, size)
        query = query.to(key.dtype) if workload.allows_8bit else query
        return partial(paged_sdpa, query, *caches, block_table=table, **lengths)

    return lambda *tensors: prepared(*tensors)()


def contiguous(workload: Workload, with_kvcache: Attention) -> Attention:
    """For FlashAttention-3, which takes a latent head's columns of V apart from the others."""

    @cache
    def prepared(query: Tensor, key: Tensor, value: Tensor) -> Callable[[], Tensor]:
        table = torch.arange(workload.batch, device=key.device)[:, None]
        key, value = _dealt(workload, key, value, table, workload.seq_k)
        query, options = query.to(key.dtype), _lengths(workload, key.device)
        if _is_latent(workload):
            options["qv"], query = query.split([workload.dim_v, workload.dim - workload.dim_v], -1)
            key = key[..., workload.dim_v :]
        scale = workload.dim**-0.5
        return partial(with_kvcache, query, key, value, softmax_scale=scale, causal=True, **options)

    return lambda *tensors: prepared(*tensors)()
