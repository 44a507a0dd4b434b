"""flash-attn's ways to attend to a K/V cache."""

from typing import Any

import torch
from torch import Tensor

from cute_attn._api import arguments, shapes
from cute_attn._api.kvcache import attend_cached
from cute_attn._api.options import Options
from cute_attn._api.paged import attend_paged
from cute_attn._call import Cache, CacheOptions
from cute_attn._errors import UnsupportedError
from cute_attn.flash_attn._options import keywords


def varlen_over_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    seqused_k: Any,
    block_table: Tensor | None,
    cache_options: CacheOptions,
    options: Options,
    out: Tensor | None,
) -> Any:
    """Packed queries over paged keys, or over the first `seqused_k` of their packed keys."""
    if options.dropout_p:
        raise UnsupportedError("cute_attn: block_table, seqused_k and descales take no dropout")
    batch = len(arguments.offsets("cu_seqlens_q", cu_seqlens_q, q)) - 1
    counts = None if seqused_k is None else arguments.indices("seqused_k", seqused_k, q, (batch,))
    if block_table is None:
        # Every sequence gets all tokens as its cache, and counts those before its own as padding.
        shapes.check_packed(q.shape, k.shape, v.shape, enable_gqa=True)
        offsets = arguments.indices("cu_seqlens_k", cu_seqlens_k, q, (batch + 1,))
        starts, ends = offsets[:-1], offsets[1:]
        counts = ends if counts is None else starts + counts.minimum(ends - starts)
        cache_options = cache_options._replace(left_padding=starts)
        k, v = (x.expand(batch, *x.shape) for x in (k, v))
    elif counts is None:
        counts = arguments.indices("cu_seqlens_k", cu_seqlens_k, q, (batch + 1,)).diff()
    cache = Cache(counts, block_table, None, None)
    return attend_paged(q, k, v, cu_seqlens_q, max_seqlen_q, cache, cache_options, options, out)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cute_attn: pass either cache_batch_idx or block_table")
        block_table = cache_batch_idx[:, None]  # Each entry of the cache is one page.
    elif block_table is None:
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("cute_attn: k and v need cache_seqlens")
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full((len(q),), cache_seqlens, dtype=torch.int32, device=q.device)
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("cute_attn: rotary_cos and rotary_sin need each other, and k and v")

    key, value = (None if x is None else x.transpose(1, 2) for x in (k, v))
    found: Any = attend_cached(
        q.transpose(1, 2),
        k_cache.transpose(1, 2),
        v_cache.transpose(1, 2),
        Cache(cache_seqlens, block_table, key, value),
        CacheOptions(
            k_descale, v_descale, cache_leftpad, None, rotary_cos, rotary_sin, rotary_interleaved
        ),
        Options(
            return_lse=return_softmax_lse,
            **keywords(softmax_scale, causal, window_size, softcap, alibi_slopes, num_splits),
        ),
    )
    out = (found[0] if return_softmax_lse else found).transpose(1, 2).contiguous()
    return (out, found[1]) if return_softmax_lse else out
