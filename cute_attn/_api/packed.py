"""`varlen_sdpa`: attention within each of several sequences that lie end to end."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from cute_attn import _torch
from cute_attn._api import arguments, shapes
from cute_attn._api.keywords import VarlenKeywords
from cute_attn._api.options import Options, checked_call
from cute_attn._api.precision import check_precision
from cute_attn._call import Packing
from cute_attn._errors import UnsupportedError
from cute_attn._ops import attention as ops


@overload
def varlen_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[VarlenKeywords],
) -> Tensor: ...
@overload
def varlen_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[VarlenKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *,
    return_lse: bool,
    **keywords: Unpack[VarlenKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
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
    batch_invariant: bool = False,
    precision: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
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
    query, key, value = arguments.checked_operands(query, key, value)
    shapes.check_packed(query.shape, key.shape, value.shape, enable_gqa)
    offsets = arguments.offsets("cu_seqlens_q", cu_seqlens_q, query)
    # A loose bound costs the fused kernels nothing.
    is_fused = query.element_size() == 2 and max(query.shape[2], value.shape[2]) <= 256
    packing = Packing(
        offsets,
        arguments.indices("cu_seqlens_k", cu_seqlens_k, query, offsets.shape),
        arguments.longest("max_seqlen_q", max_seqlen_q, query, is_fused),
        arguments.longest("max_seqlen_k", max_seqlen_k, key, is_fused),
    )
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    options = Options(
        dropout_p, is_causal, scale, enable_gqa, causal_align, window, softcap, alibi_slopes, sinks,
        return_lse, deterministic, kernel, batch_invariant, precision,
    )  # fmt: skip
    check_precision(query, key, value, None, None, options)
    call = checked_call(
        query, key, value, None, shapes.Folding.of_batch(offsets.shape[0] - 1), options
    )
    out, lse = ops.packed_forward(*packing, *call)
    out = out.squeeze(0).transpose(0, 1)
    return (out, ops.whole_lse(call, lse).squeeze(0)) if return_lse else out


def jagged_sdpa(
    query: Any, key: Any, value: Any, attn_mask: Any, bias: Any, options: Options
) -> Tensor | tuple[Tensor, Tensor]:
    """`sdpa` on nested tensors of (batch, heads, jagged, dim) or (batch, jagged, dim)."""
    if attn_mask is not None or bias is not None or options.has_descales:
        raise UnsupportedError(
            "cute_attn: nested tensors take no attn_mask, no bias and no descale"
        )
    (q, q_offsets, q_longest), (k, k_offsets, k_longest), (v, *_) = (
        _unpacked(name, x) for name, x in (("query", query), ("key", key), ("value", value))
    )
    if key.shape[-2] != value.shape[-2]:
        raise ValueError("cute_attn: nested key and value must share their offsets")
    keywords = {name: x for name, x in options._asdict().items() if not name.endswith("_descale")}
    found = varlen_sdpa(q, k, v, q_offsets, k_offsets, q_longest, k_longest, **keywords)
    shortest, longest = _torch.known_lengths(query)

    def nested(tokens: Tensor) -> Tensor:
        result = torch.nested.nested_tensor_from_jagged(
            tokens if query.dim() == 4 else tokens.squeeze(1),
            q_offsets,
            min_seqlen=shortest,
            max_seqlen=longest,
        )
        return result.transpose(1, 2) if query.dim() == 4 else result

    return (nested(found[0]), nested(found[1].T)) if options.return_lse else nested(found)


def _unpacked(name: str, tensor: Any) -> tuple[Tensor, Tensor, int]:
    """The tokens, the offsets, and a bound on the lengths that costs no wait for the GPU."""
    if not (
        getattr(tensor, "layout", None) == torch.jagged
        and tensor.dim() in (3, 4)
        and _torch.ragged_dim(tensor) == tensor.dim() - 2
        and tensor.lengths() is None
    ):
        raise UnsupportedError(
            f"cute_attn: {name} does not go with nested tensors; all three must be torch.jagged, "
            "(batch, heads, jagged, dim) or (batch, jagged, dim), and have no holes"
        )
    values = tensor.values()
    tokens = values.transpose(0, 1) if tensor.dim() == 4 else values[:, None]
    longest = _torch.known_lengths(tensor)[1]
    return tokens, tensor.offsets(), tokens.shape[0] if longest is None else longest
