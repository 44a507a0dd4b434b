"""`paged_sdpa`: one step of an inference engine, with prefills and decodes in the same batch."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from cute_attn._api import arguments, caches, shapes
from cute_attn._api.keywords import PagedKeywords
from cute_attn._api.options import Options, checked_call
from cute_attn._call import Cache, CacheOptions
from cute_attn._ops import attention as ops


@overload
def paged_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor,
    *,
    max_seqlen_q: int | Tensor,
    return_lse: Literal[False] = False,
    **keywords: Unpack[PagedKeywords],
) -> Tensor: ...
@overload
def paged_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor,
    *,
    max_seqlen_q: int | Tensor,
    return_lse: Literal[True],
    **keywords: Unpack[PagedKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor,
    *,
    max_seqlen_q: int | Tensor,
    return_lse: bool,
    **keywords: Unpack[PagedKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def paged_sdpa(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor,
    *,
    max_seqlen_q: int | Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    is_causal: bool = True,
    draft_mask: Tensor | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    out: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    kernel: str = "auto",
    batch_invariant: bool = False,
    q_descale: Tensor | float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`kvcache_sdpa` for sequences that each have their own number of queries.

    The device divides the work by the real lengths, so one CUDA graph serves them all.

    Args:
        query: (tokens, heads, dim).
        key_cache: (pages, page size, K/V heads, dim), with any strides.
        value_cache: the same, with dim_v. For MLA, pass a view of `key_cache`'s first columns.
        cu_seqlens_q: (sequences + 1,) integers: where each sequence's tokens start, and the last
            one's end.
        cache_seqlens: (sequences,) integers: the keys held before `key` is appended. Without `key`
            these are all of them, the queries' own included.
        block_table: (sequences, pages of a sequence) integers: each sequence's pages, in order.
        max_seqlen_q: no sequence has more queries. One that has is cut to this many.
        key: (tokens, K/V heads, dim), written to the cache from `cache_seqlens` on.
        value: the same, with dim_v.
        draft_mask: bool (tokens, max_seqlen_q): which of its sequence's new tokens a token sees. It
            sees all older ones.
        out: (tokens, heads, dim_v), to write the output to.

    Returns:
        (tokens, heads, dim_v); or that and the LSE, (heads, tokens). A token that is in no sequence
        gets zeros, and an LSE of -inf.
    """
    arguments.require_tensor("block_table", block_table, query)
    options = Options(
        is_causal=is_causal, scale=scale, window=window, softcap=softcap, alibi_slopes=alibi_slopes,
        sinks=sinks, return_lse=return_lse, kernel=kernel, batch_invariant=batch_invariant,
        q_descale=q_descale,
    )  # fmt: skip
    descales: Any = k_descale, v_descale
    return attend_paged(
        query, key_cache, value_cache, cu_seqlens_q, max_seqlen_q,
        Cache(cache_seqlens, block_table, key, value), CacheOptions(*descales), options, out,
        draft_mask,
    )  # fmt: skip


def attend_paged(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    offsets: Tensor,
    longest: Any,
    cache: Cache,
    cache_options: CacheOptions,
    options: Options,
    out: Tensor | None,
    drafts: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_sdpa` with all that the op can do. Without pages, each sequence has its own entry."""
    counts, pages, key, value = cache
    query, options = caches.widened(query, key_cache, key, out, options)
    query, key, value = caches.checked_tensors(query, key_cache, value_cache, key, value)
    shapes.check_paged(query.shape, key_cache.shape, value_cache.shape)
    (tokens, heads, _), kv_heads = query.shape, key_cache.shape[2]
    if key is not None and value is not None:
        caches.check_appended(key_cache, value_cache, key, value, (tokens, kv_heads))
    caches.refuse_gradients(
        query=query, key_cache=key_cache, value_cache=value_cache, key=key, value=value, out=out,
        sinks=options.sinks, alibi_slopes=options.alibi_slopes,
    )  # fmt: skip
    out = _checked_out(out, query, (tokens, heads, value_cache.shape[3]))
    offsets = arguments.offsets("cu_seqlens_q", offsets, query)
    batch = offsets.shape[0] - 1
    counts = arguments.indices("cache_seqlens", counts, query, (batch,))
    if pages is not None:
        pages = arguments.indices("block_table", pages, query, (batch, None))
    if drafts is None:
        longest = arguments.longest("max_seqlen_q", longest, query)
    else:
        drafts, longest = _checked_drafts(drafts, longest, query)
    cache_options = caches.checked_options(cache_options, options.q_descale, query, batch, kv_heads)

    def heads_first(tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.transpose(0, 1)[None]

    call = checked_call(
        heads_first(query), key_cache.transpose(1, 2), value_cache.transpose(1, 2), None,
        shapes.Folding.of_batch(batch), options._replace(causal_align="bottom_right"),
    )  # fmt: skip
    cache = Cache(counts, pages, heads_first(key), heads_first(value))
    lse = ops.PAGED(offsets, longest, drafts, heads_first(out), *cache, *call, *cache_options[:4])
    return (out, ops.whole_lse(call, lse)[0]) if options.return_lse else out


def _checked_out(out: Tensor | None, query: Tensor, shape: tuple[int, int, int]) -> Tensor:
    if out is None:
        return query.new_empty(shape)
    arguments.require_tensor("out", out, query)
    if out.dtype != query.dtype:
        raise TypeError(f"cute_attn: out is {out.dtype}; it takes query's {query.dtype}")
    shapes.check_written("out", out, shape)
    return out


def _checked_drafts(drafts: Tensor, longest: Any, query: Tensor) -> tuple[Tensor, int]:
    arguments.require_tensor("draft_mask", drafts, query)
    if drafts.dtype != torch.bool:
        raise TypeError(f"cute_attn: draft_mask is {drafts.dtype}; bool is accepted")
    if isinstance(longest, Tensor) and longest.is_cuda and drafts.dim() == 2:
        longest = drafts.shape[1]  # Reading the tensor would wait for the GPU.
    longest = arguments.longest("max_seqlen_q", longest, query)
    if drafts.dim() != 2 or drafts.shape[0] != query.shape[0] or drafts.shape[1] < longest:
        shapes.check_shape("draft_mask", drafts, (query.shape[0], longest))
    return drafts.contiguous(), longest
