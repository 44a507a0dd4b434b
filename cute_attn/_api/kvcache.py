"""`kvcache_sdpa`: attention over a K/V cache whose lengths live on the device."""

from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from cute_attn._api import arguments, caches, shapes
from cute_attn._api.keywords import KvcacheKeywords
from cute_attn._api.options import Options, checked_call
from cute_attn._call import Cache, CacheOptions
from cute_attn._ops import attention as ops


@overload
def kvcache_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[KvcacheKeywords],
) -> Tensor: ...
@overload
def kvcache_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[KvcacheKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def kvcache_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: bool,
    **keywords: Unpack[KvcacheKeywords],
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
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    batch_invariant: bool = False,
    q_descale: Tensor | float | None = None,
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
        k_descale: a cached key stands for itself times this: a number, or a tensor that broadcasts
            to (batch, K/V heads). The caches may be in float8_e4m3fn.
        v_descale: the same for values.
        q_descale: the same for queries, which may be in float8_e4m3fn too.

    Returns:
        (batch, heads, queries, dim_v), laid out in memory like `query`; or that and the LSE.
    """
    options = Options(
        is_causal=is_causal, scale=scale, window=window, softcap=softcap, alibi_slopes=alibi_slopes,
        sinks=sinks, return_lse=return_lse, kernel=kernel, batch_invariant=batch_invariant,
        q_descale=q_descale,
    )  # fmt: skip
    query, options = caches.widened(query, key_cache, key, None, options)
    descales: Any = k_descale, v_descale
    cache = Cache(cache_seqlens, block_table, key, value)
    return attend_cached(query, key_cache, value_cache, cache, CacheOptions(*descales), options)


def attend_cached(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cache: Cache,
    cache_options: CacheOptions,
    options: Options,
) -> Tensor | tuple[Tensor, Tensor]:
    """`kvcache_sdpa` with all that the op can do. Its arguments are as the caller gave them."""
    counts, pages, key, value = cache
    query, key, value = caches.checked_tensors(query, key_cache, value_cache, key, value)
    shapes.check_cached(query.shape, key_cache.shape, value_cache.shape, pages is not None)
    batch, kv_heads = query.shape[0], key_cache.shape[1]
    if key is not None and value is not None:
        rows = (batch, kv_heads, key.shape[2] if key.dim() == 4 else 1)
        caches.check_appended(key_cache, value_cache, key, value, rows)
    caches.refuse_gradients(
        query=query, key_cache=key_cache, value_cache=value_cache, key=key, value=value,
        sinks=options.sinks, alibi_slopes=options.alibi_slopes,
    )  # fmt: skip
    counts = arguments.indices("cache_seqlens", counts, query, (batch,))
    if pages is not None:
        pages = arguments.indices("block_table", pages, query, (batch, None))
    cache_options = caches.checked_options(cache_options, options.q_descale, query, batch, kv_heads)
    options = options._replace(causal_align="bottom_right")
    call = checked_call(query, key_cache, value_cache, None, None, options)
    out, lse = ops.CACHED(counts, pages, key, value, *call, *cache_options)
    return (out, ops.whole_lse(call, lse)) if options.return_lse else out
