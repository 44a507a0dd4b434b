"""`sdpa`, the replacement for torch's `scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor

from cute_attn import ops, shapes

_FAMILIES = {"auto": 0, "sm80": 80, "sm90": 90}


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel: str = "auto",
) -> Tensor:
    """softmax(scale * query @ key^T) @ value, with the arguments of torch's function.

    Args:
        query: (..., heads, queries, dim).
        key: (..., heads, keys, dim). Leading dims broadcast as in `matmul`.
        value: (..., heads, keys, dim_v).
        attn_mask: must be None.
        dropout_p: must be 0.
        is_causal: query i sees the keys up to i.
        scale: defaults to 1 / sqrt(dim).
        enable_gqa: key and value may have fewer heads, each shared by consecutive query heads.
        kernel: "sm80" (mma.sync) or "sm90" (wgmma) forces a family of kernels.

    Returns:
        (..., heads, queries, dim_v), laid out in memory like `query`.

    CUDA tensors run this project's kernels. CPU tensors run a plain PyTorch version.
    """
    if attn_mask is not None:
        raise NotImplementedError("cute_attn: attn_mask is not supported; only None is accepted")
    if dropout_p != 0:
        raise NotImplementedError(f"cute_attn: dropout_p is {dropout_p}; only 0 is accepted")
    shapes.check_operands(query, key, value)
    query, key, value, leading = shapes.as_batches_of_heads(query, key, value, enable_gqa)
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    out = ops.attend(query, key, value, scale, is_causal, _FAMILIES[kernel])
    return out if leading is None else torch.reshape(out, (*leading, *out.shape[-2:]))
