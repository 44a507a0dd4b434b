"""`varlen_sdpa`: attention within each of several sequences that lie end to end."""

from typing import Any

import torch
from torch import Tensor

from cute_attn import ops, options, shapes
from cute_attn.call import Packing
from cute_attn.errors import UnsupportedError


def varlen_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    causal_align: str = "bottom_right",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    kernel: str = "auto",
) -> Any:
    """`sdpa` on each packed sequence. The keywords are `sdpa`'s, and nothing waits for the GPU.

    Args:
        query: (tokens, heads, dim).
        key: (key tokens, K/V heads, dim).
        value: (key tokens, K/V heads, dim_v).
        cu_seqlens_q: (sequences + 1,) integers: where each sequence starts, and the last ends.
        cu_seqlens_k: the same for keys and values.
        max_seqlen_q: no sequence has more queries. One that has is cut to this many.
        max_seqlen_k: the same for keys.

    Returns:
        (tokens, heads, dim_v); or that and the LSE, (heads, tokens). A token that is in no sequence
        gets zeros, and an LSE of -inf.
    """
    query, key, value, _ = options.checked_operands(query, key, value, None)
    shapes.check_packed(query.shape, key.shape, value.shape, enable_gqa)
    offsets = options.indices("cu_seqlens_q", cu_seqlens_q, query, (None,))
    if offsets.shape[0] == 0:
        raise ValueError("cute_attn: cu_seqlens_q is empty; it takes (sequences + 1,)")
    packing = Packing(
        offsets,
        options.indices("cu_seqlens_k", cu_seqlens_k, query, offsets.shape),
        options.longest("max_seqlen_q", max_seqlen_q, query, value),
        options.longest("max_seqlen_k", max_seqlen_k, key, value),
    )
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    call = options.call(
        query, key, value, None, shapes.Folding.of_batch(offsets.shape[0] - 1), dropout_p=dropout_p,
        is_causal=is_causal, scale=scale, causal_align=causal_align, window=window, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, deterministic=deterministic, kernel=kernel,
    )  # fmt: skip
    out, lse = ops.packed_forward(*packing, *call)
    out = out.squeeze(0).transpose(0, 1)
    return (out, ops.whole_lse(call, lse).squeeze(0)) if return_lse else out


def jagged_sdpa(query: Any, key: Any, value: Any, attn_mask: Any, **keywords: Any) -> Any:
    """`sdpa` on nested tensors of (batch, heads, jagged, dim) or (batch, jagged, dim)."""
    if attn_mask is not None:
        raise UnsupportedError("cute_attn: nested tensors take no attn_mask")
    (q, q_offsets, q_longest), (k, k_offsets, k_longest), (v, *_) = (
        _unpacked(name, x) for name, x in (("query", query), ("key", key), ("value", value))
    )
    if key.shape[-2] != value.shape[-2]:
        raise ValueError("cute_attn: nested key and value must share their offsets")
    found = varlen_sdpa(q, k, v, q_offsets, k_offsets, q_longest, k_longest, **keywords)

    def nested(tokens: Tensor) -> Tensor:
        result = torch.nested.nested_tensor_from_jagged(
            tokens if query.dim() == 4 else tokens.squeeze(1),
            q_offsets,
            min_seqlen=query._maybe_min_seqlen,
            max_seqlen=query._maybe_max_seqlen,
        )
        return result.transpose(1, 2) if query.dim() == 4 else result

    return (nested(found[0]), nested(found[1].T)) if keywords["return_lse"] else nested(found)


def _unpacked(name: str, tensor: Any) -> tuple[Tensor, Tensor, int]:
    """The tokens, the offsets, and a bound on the lengths that costs no wait for the GPU."""
    if not (
        getattr(tensor, "layout", None) == torch.jagged
        and tensor.dim() in (3, 4)
        and tensor._ragged_idx == tensor.dim() - 2
        and tensor.lengths() is None
    ):
        raise UnsupportedError(
            f"cute_attn: {name} does not go with nested tensors; all three must be torch.jagged, "
            "(batch, heads, jagged, dim) or (batch, jagged, dim), and have no holes"
        )
    values = tensor.values()
    tokens = values.transpose(0, 1) if tensor.dim() == 4 else values[:, None]
    longest = tensor._maybe_max_seqlen
    return tokens, tensor.offsets(), tokens.shape[0] if longest is None else longest
