"""`sdpa`, the replacement for torch's `scaled_dot_product_attention`."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from cute_attn import _torch
from cute_attn._api import arguments, fp8, masks, shapes
from cute_attn._api.keywords import SdpaKeywords
from cute_attn._api.options import Options, causal_bias, checked_call, checked_scale
from cute_attn._api.packed import jagged_sdpa
from cute_attn._api.precision import check_precision
from cute_attn._call import FP8, Call, Descales, Sparsity
from cute_attn._ops import attention as ops
from cute_attn._ops import plain
from cute_attn._sparse.mask import SparseMask


@overload
def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | SparseMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[SdpaKeywords],
) -> Tensor: ...
@overload
def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | SparseMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[SdpaKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | SparseMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: bool,
    **keywords: Unpack[SdpaKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | SparseMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    kernel: str = "auto",
    batch_invariant: bool = False,
    bias: Tensor | None = None,
    precision: str | None = None,
    q_descale: Tensor | float | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * query @ key^T + attn_mask) @ value, with the arguments of torch's function.

    Args:
        query: (..., heads, queries, dim). All three may be jagged nested tensors, or DTensors.
        key: (..., heads, keys, dim). Leading dims broadcast as in `matmul`.
        value: (..., heads, keys, dim_v).
        attn_mask: bool (True attends), additive, a `SparseMask` or a `CausalBias`. Broadcasts to
            the scores.
        dropout_p: the fraction of weights to drop, whenever it is above 0.
        is_causal: a query sees no key past its diagonal.
        scale: defaults to 1 / sqrt(dim).
        enable_gqa: key and value may have fewer heads, each shared by consecutive query heads.
        causal_align: the diagonal starts at the "top_left", or ends at the "bottom_right".
        window: how many keys a query sees (left, right) of its diagonal; None leaves a side open.
        softcap: scores become softcap * tanh(score / softcap), before any mask.
        alibi_slopes: (heads,) or (batch, heads); scores fall by slope * distance from the diagonal.
        sinks: (heads,) logits that join each softmax and carry no value.
        return_lse: also return each query's log-sum-exp, in float32.
        deterministic: a bit-reproducible backward. None follows torch's setting.
        kernel: "sm80" (mma.sync) or "sm90" (wgmma) forces a family of kernels.
        batch_invariant: a query's result has the same bits, whatever else is in the call.
        bias: added to the scores, beside any mask. Broadcasts to them by itself; differentiable.
        precision: "8bit" lets a forward on 16-bit tensors multiply in 8 bits, where that is faster.
        q_descale: if all three tensors are float8_e4m3fn, a query stands for itself times this: a
            number, or a tensor that broadcasts to (batch, K/V heads). The output is bfloat16.
        k_descale: the same for keys.
        v_descale: the same for values.

    Returns:
        (..., heads, queries, dim_v), laid out in memory like `query`; or that and the LSE.

    CUDA tensors run this project's kernels. CPU tensors run a reference version in PyTorch.
    """
    if (
        attn_mask is bias is alibi_slopes is sinks is window is softcap is deterministic is None  # type: ignore[comparison-overlap]
        and (dropout_p, causal_align, return_lse, kernel) == (0, "top_left", False, "auto")
        and not batch_invariant
        and precision is None
        and q_descale is k_descale is v_descale is None
        and (out := plain_sdpa(query, key, value, is_causal, scale, enable_gqa)) is not None
    ):
        return out
    options = Options(
        dropout_p, is_causal, scale, enable_gqa, causal_align, window, softcap, alibi_slopes, sinks,
        return_lse, deterministic, kernel, batch_invariant, precision, q_descale, k_descale,
        v_descale,
    )  # fmt: skip
    return _attend(query, key, value, attn_mask, bias, options)


def plain_sdpa(
    query: Any, key: Any, value: Any, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor | None:
    """The commonest call, at the least host time; None if these tensors need more care."""
    if not (
        type(query) is type(key) is type(value) is Tensor
        and query.is_cuda is key.is_cuda is value.is_cuda is True
        and query.dtype is not FP8
        and not _torch.is_intercepted()
        and not _torch.is_any_autocast_enabled()
    ):
        return None
    try:
        if not shapes.are_folded(query.shape, key.shape, value.shape, enable_gqa):
            return None
        call = query, key, value, checked_scale(scale, query), bool(is_causal)
        if not (torch.is_grad_enabled() and _torch.any_requires_grad(query, key, value)):
            out: Tensor = plain.infer(*call)
            return out
        return None if _torch.is_below_autograd() else plain.recorded_forward(*call)[0]
    except RuntimeError:
        arguments.checked_operands(query, key, value)  # It explains a mistake better.
        raise


def _attend(
    query: Any, key: Any, value: Any, mask: Any, bias: Any, options: Options
) -> Tensor | tuple[Tensor, Tensor]:
    if type(query) is not Tensor:
        if getattr(query, "is_nested", False):
            return jagged_sdpa(query, key, value, mask, bias, options)
        if hasattr(query, "device_mesh"):
            from cute_attn._api.sharded import on_shards  # DTensor takes long to import.

            return on_shards(_attend, query, key, value, mask, bias, options)
    call, sparsity, folding, descales = bind_any_dtype(query, key, value, mask, options, bias)
    if descales is not None:
        out, lse = ops.FP8_FORWARD(*descales, *call)
        return (out, ops.whole_lse(call, lse)) if options.return_lse else out
    if not options.return_lse:
        out = ops.output(call, sparsity)
        return folding.unfold(out) if folding else out
    out, lse = ops.output_and_lse(call, sparsity)
    return (folding.unfold(out), folding.unfold(lse)) if folding else (out, lse)


def bind_any_dtype(
    query: Any, key: Any, value: Any, mask: Any, options: Options, bias: Any
) -> tuple[Call, Sparsity | None, shapes.Folding | None, Descales | None]:
    """`bind` for FP8 tensors too. There are descales only if the call is for their own op."""
    if fp8.is_meant(query, key, value, options):
        operands = fp8.Operands.checked(query, key, value, mask, bias, options)
        if call := operands.call():
            return call, None, None, operands.descales
        query, key, value, options = operands.dequantized()
    return *bind(query, key, value, mask, options, bias), None


def bind(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Options, bias: Any = None
) -> tuple[Call, Sparsity | None, shapes.Folding | None]:
    """Checks `sdpa`'s arguments, and turns them into the ops'."""
    if mask is not None and (align := causal_bias(mask, options.is_causal, options.causal_align)):
        mask, options = None, options._replace(is_causal=True, causal_align=align)
    query, key, value = arguments.checked_operands(query, key, value)
    check_precision(query, key, value, mask, bias, options)
    sparsity = None
    if mask is not None or bias is not None:
        mask, sparsity = masks.for_ops(mask, bias, (query, key, value), options.enable_gqa)
    query, key, value, mask, folding = shapes.fold(query, key, value, mask, options.enable_gqa)
    if sparsity:
        sparsity = Sparsity(shapes.fold_blocks(sparsity.blocks, folding), sparsity.patterns)
    return checked_call(query, key, value, mask, folding, options), sparsity, folding
