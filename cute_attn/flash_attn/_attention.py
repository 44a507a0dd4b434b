"""The functions that take Q, K and V apart, and append to no cache."""

from typing import Any

from torch import Tensor

from cute_attn._api import shapes
from cute_attn._api.attention import sdpa
from cute_attn._api.options import Options
from cute_attn._api.packed import varlen_sdpa
from cute_attn._call import CacheOptions
from cute_attn.flash_attn._caches import varlen_over_cache
from cute_attn.flash_attn._options import keywords, refuse_dropout_mask


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    num_splits: int = 0,
) -> Any:
    refuse_dropout_mask(return_attn_probs, dropout_p)
    found: Any = sdpa(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        dropout_p=dropout_p,
        enable_gqa=True,
        causal_align="bottom_right",
        return_lse=return_attn_probs,
        deterministic=deterministic or None,
        **keywords(softmax_scale, causal, window_size, softcap, alibi_slopes, num_splits),
    )
    out = (found[0] if return_attn_probs else found).transpose(1, 2).contiguous()
    return (out, found[1], out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Any = None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    s_aux: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    scheduler_metadata: Any = None,
    fa_version: int | None = None,
) -> Any:
    """The keyword-only arguments are vLLM's. The last two are hints, and change no result."""
    refuse_dropout_mask(return_attn_probs, dropout_p)
    return_lse = return_attn_probs or return_softmax_lse
    options = keywords(softmax_scale, causal, window_size, softcap, alibi_slopes, num_splits)
    options |= {"dropout_p": dropout_p, "sinks": s_aux, "return_lse": return_lse}
    found: Any
    if block_table is seqused_k is q_descale is k_descale is v_descale is None:
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        found = varlen_sdpa(q, k, v, *lengths, deterministic=deterministic or None, **options)
    else:
        found = varlen_over_cache(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, seqused_k, block_table,
            CacheOptions(k_descale, v_descale), Options(**options, q_descale=q_descale), out,
        )  # fmt: skip
    result, lse = found if return_lse else (found, None)
    if out is None:
        out = result.contiguous()
    elif out is not result:
        shapes.check_written("out", out, result.shape)
        out.copy_(result)
    if return_attn_probs:
        return out, lse, result.new_empty(0)
    return (out, lse) if return_softmax_lse else out
