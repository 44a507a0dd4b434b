"""The functions that take K and V, or all three, stacked before the heads of one tensor.

Each then takes the options of `flash_attn_func`, from `dropout_p` on. The kernels read the views.
"""

from typing import Any

from torch import Tensor

from cute_attn.flash_attn._attention import flash_attn_func, flash_attn_varlen_func


def _unstacked(name: str, stacked: Tensor, *leading: str) -> tuple[Tensor, ...]:
    """`name` has a letter for each tensor in the stack."""
    if stacked.dim() != len(leading) + 3 or stacked.shape[-3] != len(name):
        raise ValueError(
            f"cute_attn: {name} is {tuple(stacked.shape)}; it takes "
            f"({', '.join(leading)}, {len(name)}, heads, dim)"
        )
    return stacked.unbind(-3)


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    q, k, v = _unstacked("qkv", qkv, "batch", "rows")
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    k, v = _unstacked("kv", kv, "batch", "rows")
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **keywords: Any
) -> Any:
    q, k, v = _unstacked("qkv", qkv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **keywords
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *options: Any,
    **keywords: Any,
) -> Any:
    k, v = _unstacked("kv", kv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, **keywords
    )
