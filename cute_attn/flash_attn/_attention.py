"""The functions that take Q, K and V apart, and turn their arguments into ours."""

from typing import Any

import torch
from torch import Tensor

from cute_attn._api.attention import sdpa
from cute_attn._api.kvcache import kvcache_sdpa
from cute_attn._api.packed import varlen_sdpa
from cute_attn._errors import UnsupportedError


def _refuse(**given: Any) -> None:
    for name, argument in given.items():
        if argument is not None and argument is not False:
            raise UnsupportedError(f"cute_attn: flash_attn's {name} is not supported")


def _refuse_dropout_mask(return_attn_probs: bool, dropout_p: float) -> None:
    if return_attn_probs and dropout_p > 0:
        raise UnsupportedError(
            "cute_attn: flash_attn's return_attn_probs gives the LSE, but no dropout mask; "
            "it needs dropout_p=0"
        )


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    return {
        "scale": softmax_scale,
        "is_causal": causal,
        "window": tuple(None if side < 0 else side for side in window_size),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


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
) -> Any:
    _refuse_dropout_mask(return_attn_probs, dropout_p)
    found: Any = sdpa(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        dropout_p=dropout_p,
        enable_gqa=True,
        causal_align="bottom_right",
        return_lse=return_attn_probs,
        deterministic=deterministic or None,
        **_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    out = (found[0] if return_attn_probs else found).transpose(1, 2).contiguous()
    return (out, found[1], out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    _refuse(block_table=block_table)
    _refuse_dropout_mask(return_attn_probs, dropout_p)
    found: Any = varlen_sdpa(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=dropout_p,
        return_lse=return_attn_probs,
        deterministic=deterministic or None,
        **_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    out = (found[0] if return_attn_probs else found).contiguous()
    return (out, found[1], out.new_empty(0)) if return_attn_probs else out


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`positions` is (batch, rows or 1). One past the tables takes their last row."""
    pairs = cos.shape[-1]
    cos, sin = (table[positions.clamp(0, len(table) - 1), None].float() for table in (cos, sin))
    axis = -1 if interleaved else -2
    first, second = (
        x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    )
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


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
) -> Any:
    """`num_splits` is a hint that changes no result, and the plan makes its own choice."""
    _refuse(cache_leftpad=cache_leftpad)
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

    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("cute_attn: rotary_cos and rotary_sin need each other, and k and v")
        if (
            rotary_cos.shape != rotary_sin.shape
            or rotary_cos.dim() != 2
            or 2 * rotary_cos.shape[1] > q.shape[-1]
        ):
            raise ValueError(
                f"cute_attn: rotary_cos is {tuple(rotary_cos.shape)} and rotary_sin "
                f"{tuple(rotary_sin.shape)}; both take (positions, up to {q.shape[-1] // 2})"
            )
        # Queries without an order among them all stand at the end of the cache.
        ordered = causal or max(window_size) >= 0
        q, k = (
            _rotated(
                x,
                rotary_cos,
                rotary_sin,
                cache_seqlens[:, None] + torch.arange(rows, device=q.device),
                rotary_interleaved,
            )
            for x, rows in ((q, q.shape[1] if ordered else 1), (k, k.shape[1]))
        )

    found: Any = kvcache_sdpa(
        q.transpose(1, 2),
        k_cache.transpose(1, 2),
        v_cache.transpose(1, 2),
        cache_seqlens,
        key=None if k is None else k.transpose(1, 2),
        value=None if v is None else v.transpose(1, 2),
        block_table=block_table,
        return_lse=return_softmax_lse,
        **_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    out = (found[0] if return_softmax_lse else found).transpose(1, 2).contiguous()
    return (out, found[1]) if return_softmax_lse else out
