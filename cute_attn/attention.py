"""`sdpa`, the replacement for torch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cute_attn import ops, options, shapes
from cute_attn.call import Call
from cute_attn.packed import jagged_sdpa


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
    causal_align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    kernel: str = "auto",
) -> Any:
    """softmax(scale * query @ key^T + attn_mask) @ value, with the arguments of torch's function.

    Args:
        query: (..., heads, queries, dim). All three may be jagged nested tensors, or DTensors.
        key: (..., heads, keys, dim). Leading dims broadcast as in `matmul`.
        value: (..., heads, keys, dim_v).
        attn_mask: bool (True attends), additive, or a `CausalBias`. Broadcasts to the scores.
        dropout_p: the share of weights to drop, whenever it is above 0.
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

    Returns:
        (..., heads, queries, dim_v), laid out in memory like `query`; or that and the LSE.

    CUDA tensors run this project's kernels. CPU tensors run a plain PyTorch version.
    """
    if (
        attn_mask is alibi_slopes is sinks is window is softcap is None  # type: ignore[comparison-overlap]
        and (dropout_p, causal_align, return_lse, kernel) == (0, "top_left", False, "auto")
        and (out := ops.plain_inference(query, key, value, is_causal, scale, enable_gqa))
        is not None
    ):
        return out
    if type(query) is not Tensor and (front := _front_for(query)):
        return front(
            query, key, value, attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale,
            enable_gqa=enable_gqa, causal_align=causal_align, window=window, softcap=softcap,
            alibi_slopes=alibi_slopes, sinks=sinks, return_lse=return_lse,
            deterministic=deterministic, kernel=kernel,
        )  # fmt: skip
    call, folding = bind(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, causal_align,
        window, softcap, alibi_slopes, sinks, deterministic, kernel,
    )  # fmt: skip
    if not return_lse:
        out = ops.output(call)
        return folding.unfold(out) if folding else out
    out, lse = ops.output_and_lse(call)
    return (folding.unfold(out), folding.unfold(lse)) if folding else (out, lse)


def _front_for(query: Any) -> Callable[..., Any] | None:
    """The function that serves a subclass of Tensor, if it needs one."""
    if getattr(query, "is_nested", False):
        return jagged_sdpa
    if hasattr(query, "device_mesh"):
        from cute_attn.integrations.distributed import sharded_sdpa

        return sharded_sdpa
    return None


def bind(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    kernel: str = "auto",
) -> tuple[Call, shapes.Folding | None]:
    """Checks `sdpa`'s arguments, and turns them into the ops'."""
    if attn_mask is not None and (align := options.causal_bias(attn_mask, is_causal, causal_align)):
        attn_mask, is_causal, causal_align = None, True, align
    query, key, value, attn_mask = options.checked_operands(query, key, value, attn_mask)
    query, key, value, attn_mask, folding = shapes.fold(query, key, value, attn_mask, enable_gqa)
    call = options.call(
        query, key, value, attn_mask, folding, dropout_p=dropout_p, is_causal=is_causal,
        scale=scale, causal_align=causal_align, window=window, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, deterministic=deterministic, kernel=kernel,
    )  # fmt: skip
    return call, folding
