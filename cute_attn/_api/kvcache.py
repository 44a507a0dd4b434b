"""`kvcache_sdpa`: attention over a K/V cache whose lengths live on the device."""

from typing import Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from cute_attn._api import arguments, shapes
from cute_attn._api.keywords import CacheKeywords
from cute_attn._api.options import Options, checked_call
from cute_attn._errors import UnsupportedError
from cute_attn._ops import attention as ops
from cute_attn._ops.registration import refuse_tangents


@overload
def kvcache_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[CacheKeywords],
) -> Tensor: ...
@overload
def kvcache_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[CacheKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def kvcache_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: bool,
    **keywords: Unpack[CacheKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def kvcache_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    key: Tensor | None = None,
    value: Tensor | None = None,
    block_table: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    kernel: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends to a cache, then attends to it. For inference; one CUDA graph serves all lengths.

    The last query's diagonal is the last key. The other keywords are `sdpa`'s.

    Args:
        query: (batch, heads, queries, dim).
        key_cache: (batch, K/V heads, capacity, dim); with `block_table`, (pages, K/V heads, page
            size, dim). What lies past a sequence's length has no effect.
        value_cache: the same, with dim_v.
        cache_seqlens: (batch,) integers: how many keys each sequence has before this call. It is
            left unchanged.
        key: (batch, K/V heads, new keys, dim), written to the cache from `cache_seqlens` on.
        value: the same, with dim_v.
        block_table: (batch, pages of a sequence) integers: each sequence's pages, in order.

    Returns:
        (batch, heads, queries, dim_v), laid out in memory like `query`; or that and the LSE.
    """
    fresh = {"key": key, "value": value}
    if (key is None) != (value is None):
        raise ValueError("cute_attn: pass both key and value, or neither")
    query, key, value = arguments.checked_for_cache(query, key_cache, value_cache, key, value)
    shapes.check_cached(query, key_cache, value_cache, key, value, block_table is not None)
    if torch.is_grad_enabled():
        given = {"query": query, "key_cache": key_cache, "value_cache": value_cache, "sinks": sinks}
        for name, tensor in (given | fresh).items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise UnsupportedError(
                    f"cute_attn: kvcache_sdpa has no gradient, but {name} requires one; "
                    "call it under torch.no_grad()"
                )
    refuse_tangents(query, key_cache, value_cache, key, value, alibi_slopes, sinks)
    batch = query.shape[0]
    counts = arguments.indices("cache_seqlens", cache_seqlens, query, (batch,))
    if block_table is not None:
        block_table = arguments.indices("block_table", block_table, query, (batch, None))
    options = Options(
        is_causal=is_causal, scale=scale, causal_align="bottom_right", window=window,
        softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, kernel=kernel,
    )  # fmt: skip
    call = checked_call(query, key_cache, value_cache, None, None, options)
    out, lse = ops.CACHED(counts, block_table, key, value, *call)
    return (out, ops.whole_lse(call, lse)) if return_lse else out
