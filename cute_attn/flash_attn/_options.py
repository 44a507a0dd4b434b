"""Turns the options that flash-attn's functions share into ours."""

from typing import Any

from torch import Tensor

from cute_attn._errors import UnsupportedError


def keywords(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int] | None,
    softcap: float,
    alibi_slopes: Tensor | None,
    num_splits: int | None,
) -> dict[str, Any]:
    """One split is how callers ask for batch invariance. Any other number is a hint."""
    sides = (-1, -1) if window_size is None else window_size
    return {
        "scale": softmax_scale,
        "is_causal": causal,
        "window": tuple(None if side < 0 else side for side in sides),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "batch_invariant": num_splits == 1,
    }


def refuse_dropout_mask(return_attn_probs: bool, dropout_p: float) -> None:
    if return_attn_probs and dropout_p > 0:
        raise UnsupportedError(
            "cute_attn: flash_attn's return_attn_probs gives the LSE, but no dropout mask; "
            "it needs dropout_p=0"
        )
