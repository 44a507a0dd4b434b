"""The accuracy rule that the tests and the commands share.

A result may be off from float64 by twice as much as unfused PyTorch in the same dtype, plus a
rounding floor. Errors are largest absolute differences.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

NAMES = ("out", "dQ", "dK", "dV")

# Keeps the floor above 0 where the exact result vanishes by cancellation. Inputs are of order 1.
_LEAST_MAGNITUDE = 1 / 16


def unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention as two matmuls and a softmax, each rounded to the inputs' dtype."""
    if enable_gqa:
        key, value = (
            tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], dim=-3)
            for tensor in (key, value)
        )
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = torch.where(attn_mask, scores, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = torch.where(visible, scores, -math.inf)
    no_key = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(no_key, 0).softmax(-1).masked_fill(no_key, 0)
    return weights.to(value.dtype) @ value


def results(
    attention: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_out: Tensor | None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> list[Tensor]:
    """The output, followed by the inputs' gradients if there is a `grad_out`."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_(grad_out is not None) for x in inputs]
    out = attention(*leaves, **options)
    if grad_out is None:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(out.dtype))]


@dataclass(frozen=True)
class Error:
    name: str
    measured: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.measured <= self.allowed  # False for NaN.


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def errors(
    found: Sequence[Tensor],
    exact: Sequence[Tensor],
    baseline: Sequence[Tensor],
    names: Sequence[str] = NAMES,
) -> list[Error]:
    """Judges results against float64 ones, given unfused PyTorch's as the `baseline`."""
    judged = []
    for index, (result, truth, rough) in enumerate(zip(found, exact, baseline, strict=True)):
        if result.shape != truth.shape:
            raise ValueError(f"{names[index]} has shape {result.shape}, not {truth.shape}")
        floor = torch.finfo(result.dtype).eps * max(_largest(truth), _LEAST_MAGNITUDE)
        allowed = 2 * _largest(rough - truth) + floor
        judged.append(Error(names[index], _largest(result - truth), allowed))
    return judged
