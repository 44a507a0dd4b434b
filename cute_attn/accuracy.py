"""The accuracy rule that the tests and the commands share.

A result may be off from float64 by twice as much as unfused PyTorch in the same dtype, plus a
rounding floor. Errors are largest absolute differences. 8-bit products are judged by their
relative error instead.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Keeps the floor above 0 where the exact result vanishes by cancellation. Inputs are of order 1.
_LEAST_MAGNITUDE = 1 / 16

LIMIT_OF_8_BITS = 0.042  # It is for normal inputs.


def _scores(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    causal_align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    i, j = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    i = i[:, None] + (len(j) - len(i) if causal_align == "bottom_right" else 0)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * (i - j).abs()).to(scores.dtype)
    if bias is not None:
        scores = scores + bias
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.where(attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    left, right = window or (None, None)
    if is_causal or right is not None:
        scores = scores.where(j <= i + (0 if is_causal else right or 0), -math.inf)
    return scores if left is None else scores.where(j >= i - left, -math.inf)


def unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    enable_gqa: bool = False,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    dropout_gains: Tensor | None = None,
    **options: Any,
) -> Any:
    """`sdpa` as two matmuls and a softmax, each rounded to the inputs' dtype.

    In place of random dropout it takes what to multiply the weights by.
    """
    if enable_gqa:
        key, value = (
            tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], dim=-3)
            for tensor in (key, value)
        )
    logits = _scores(query, key, **options)
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:-1], 1)], dim=-1)
    no_key = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(no_key, 0)
    weights = logits.softmax(-1).masked_fill(no_key, 0)[..., : key.shape[-2]]
    out = (weights if dropout_gains is None else weights * dropout_gains).to(value.dtype) @ value
    return (out, logits.logsumexp(-1).masked_fill(no_key[..., 0], -math.inf)) if return_lse else out


def learned(options: dict[str, Any]) -> list[str]:
    """The options that need a gradient."""
    return [name for name, x in options.items() if isinstance(x, Tensor) and x.requires_grad]


def _leaves(
    inputs: Sequence[Tensor], options: dict[str, Any], dtype: torch.dtype | None, need_grad: bool
) -> dict[str, Tensor]:
    widen = dtype is not None and dtype != inputs[0].dtype
    given = dict(zip("QKV", inputs, strict=True)) | {
        name: options[name] for name in learned(options)
    }
    return {
        name: x.detach().to(dtype if widen else x.dtype).requires_grad_(need_grad)
        for name, x in given.items()
    }


def _outputs(
    attention: Callable[..., Any],
    leaves: dict[str, Tensor],
    options: dict[str, Any],
    with_lse: bool,
) -> dict[str, Tensor]:
    options = options | {name: leaves[name] for name in learned(options)}
    if not with_lse:
        return {"out": attention(leaves["Q"], leaves["K"], leaves["V"], **options)}
    pair = attention(leaves["Q"], leaves["K"], leaves["V"], return_lse=True, **options)
    return dict(zip(("out", "lse"), pair, strict=True))


def results(
    attention: Callable[..., Any],
    inputs: Sequence[Tensor],
    grad_out: Tensor | None,
    dtype: torch.dtype | None = None,
    grad_lse: Tensor | None = None,
    **options: Any,
) -> dict[str, Tensor]:
    """The output; with `grad_out` all gradients too, and with `grad_lse` the LSE.

    A `dtype` other than the inputs' applies to the learned options as well.
    """
    leaves = _leaves(inputs, options, dtype, need_grad=grad_out is not None)
    found = _outputs(attention, leaves, options, with_lse=grad_lse is not None)
    if grad_out is not None:
        seeds = [grad_out] if grad_lse is None else [grad_out, grad_lse]
        seeds = [seed.to(result.dtype) for seed, result in zip(seeds, found.values(), strict=True)]
        grads = torch.autograd.grad(list(found.values()), list(leaves.values()), seeds)
        found |= {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: result.detach() for name, result in found.items()}


def derivatives(
    attention: Callable[..., Any],
    inputs: Sequence[Tensor],
    grad_out: Tensor,
    direction: Sequence[Tensor],
    dtype: torch.dtype | None = None,
    grad_lse: Tensor | None = None,
    **options: Any,
) -> dict[str, Tensor]:
    """The output, its tangent ("tout"), and the results of a double backward ("ddQ", "ddout").

    `direction` has a tensor for Q, K, V and each learned option. It is both their tangent and the
    gradient of their gradient. The other arguments are those of `results`.
    """
    leaves = _leaves(inputs, options, dtype, need_grad=True)
    along = {name: x.to(leaves[name].dtype) for name, x in zip(leaves, direction, strict=True)}
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(x, along[name]) for name, x in leaves.items()}
        outputs = _outputs(attention, duals, options, with_lse=grad_lse is not None)
        pairs = {name: forward_ad.unpack_dual(x) for name, x in outputs.items()}
        found = {f"t{name}": x.tangent.detach() for name, x in pairs.items()}
        outputs = {name: x.primal for name, x in pairs.items()}
    del duals, pairs  # The tangents' graph may hold several score matrices.
    seeds = {
        name: seed.detach().to(x.dtype).requires_grad_()
        for (name, x), seed in zip(outputs.items(), (grad_out, grad_lse), strict=False)
        if seed is not None
    }
    grads = torch.autograd.grad(
        list(outputs.values()), list(leaves.values()), list(seeds.values()), create_graph=True
    )
    leaves |= seeds
    second = torch.autograd.grad(grads, list(leaves.values()), list(along.values()))
    found |= {f"dd{name}": x for name, x in zip(leaves, second, strict=True)}
    return {"out": outputs["out"].detach()} | found


@dataclass(frozen=True)
class Error:
    name: str
    measured: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.measured <= self.allowed  # False for NaN.


def _distance(result: Tensor, truth: Tensor) -> float:
    difference = (result - truth).where(result != truth, 0)  # An LSE may be -inf in both.
    return difference.abs().max().item() if difference.numel() else 0.0


def relative_error(result: Tensor, truth: Tensor) -> float:
    """In the L2 norm. It is 0 where the two are equal, even if they are all zeros."""
    difference = (result.double() - truth).norm()
    return 0.0 if difference == 0 else float(difference / truth.norm())


def error_of_8_bits(out: Tensor, truth: Tensor) -> Error:
    return Error("out, relative", relative_error(out, truth), LIMIT_OF_8_BITS)


def errors(
    found: dict[str, Tensor], exact: dict[str, Tensor], baseline: dict[str, Tensor]
) -> list[Error]:
    """Judges results against float64 ones, given unfused PyTorch's as the `baseline`."""
    epsilon = torch.finfo(found["out"].dtype).eps
    judged = []
    for name, truth in exact.items():
        if found[name].shape != truth.shape:
            raise ValueError(f"{name} has shape {found[name].shape}, not {truth.shape}")
        magnitude = _distance(truth.nan_to_num(neginf=0), truth.new_zeros(()))
        allowed = 2 * _distance(baseline[name], truth) + epsilon * max(magnitude, _LEAST_MAGNITUDE)
        judged.append(Error(name, _distance(found[name], truth), allowed))
    return judged
