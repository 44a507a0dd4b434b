"""The ops on dense tensors, and `merge`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_attn._call import OPEN, Call, Descales, working_dtype
from cute_attn._reference.descales import dequantized


def widened(call: Call) -> Call:
    """In the working dtype, with a K/V head for each query head."""
    dtype, group = working_dtype(call.query), call.query.shape[1] // max(call.key.shape[1], 1)
    key, value = (x.to(dtype).repeat_interleave(group, dim=1) for x in (call.key, call.value))
    return call._replace(query=call.query.to(dtype), key=key, value=value)


def product(left: Tensor, right: Tensor, in_order: bool = False) -> Tensor:
    """Rounded once: in fp32, a long sum's error depends on the order that the CPU's BLAS takes.

    That order also depends on the shapes, so batch invariance adds the terms one by one.
    """
    dtype, left, right = left.dtype, left.double(), right.double()
    if not in_order:
        return (left @ right).to(dtype)
    total = left[..., :0] @ right[..., :0, :]
    for column, row in zip(left.unbind(-1), right.unbind(-2), strict=True):
        total += column[..., None] * row[..., None, :]
    return total.to(dtype)


class Scores(NamedTuple):
    values: Tensor
    derivative: Tensor | float  # It is the softcap's.
    curvature: Tensor | float  # It is the second derivative over the first.


def for_each_entry(mask: Tensor, call: Call) -> Tensor:
    return mask.repeat_interleave(len(call.query) // max(len(mask), 1), dim=0)


def _summed_runs(tensor: Tensor, dim: int, count: int) -> Tensor:
    """Undoes a repeat_interleave of `count` entries, as its gradient does."""
    return torch.unflatten(tensor, dim, (count, tensor.shape[dim] // max(count, 1))).sum(dim + 1)


def summed_for_mask(grad_scores: Tensor, call: Call) -> Tensor:
    assert call.mask is not None
    return _summed_runs(grad_scores, 0, len(call.mask)).sum_to_size(call.mask.shape)


def summed_over_groups(grads: Tensor, given: Call) -> Tensor:
    """From a gradient of the widened K or V."""
    return _summed_runs(grads, 1, given.key.shape[1])


def scores_of(call: Call, visible: Tensor | None) -> Scores:
    scores = product(call.query, call.key.mT, call.batch_invariant) * call.scale
    derivative: Tensor | float = 1.0
    curvature: Tensor | float = 0.0
    if call.softcap:
        squashed = (scores / call.softcap).tanh()
        scores, derivative = squashed * call.softcap, 1 - squashed.square()
        curvature = -2 * squashed / call.softcap
    queries, keys = scores.shape[2:]
    diagonal = torch.arange(queries) + (keys - queries if call.bottom_right else 0)
    lead = torch.arange(keys) - diagonal[:, None]
    if call.slopes is not None:
        scores = scores - call.slopes[..., None, None] * lead.abs()
    if call.mask is not None:
        mask = for_each_entry(call.mask, call)
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if visible is not None:
        scores = scores.where(visible, -math.inf)
    if call.left != OPEN:
        scores = scores.where(-lead <= call.left, -math.inf)
    if call.right != OPEN:
        scores = scores.where(lead <= call.right, -math.inf)
    return Scores(scores, derivative, curvature)


def dropout_gains(call: Call, like: Tensor) -> Tensor | float:
    if call.seed is None:
        return 1.0
    draws = torch.rand(like.shape, generator=torch.Generator().manual_seed(int(call.seed)))
    gain = 1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0
    return (draws >= call.dropout_p).to(like.dtype) * gain


def _split_lse(logits: Tensor, in_order: bool = False) -> Tensor:
    peak = torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(-1, keepdim=True)
    shift = torch.where(peak == -math.inf, 0, peak)
    if not in_order:
        return torch.cat([shift, (logits - shift).logsumexp(-1, keepdim=True)], dim=-1)
    total = product((logits - shift).exp(), logits.new_ones(logits.shape[-1], 1), in_order)
    return torch.cat([shift, total.log()], dim=-1)


def probabilities_of(logits: Tensor, lse: Tensor) -> Tensor:
    shift, rest = lse.split(1, dim=-1)
    return torch.where(rest == -math.inf, 0, (logits - shift - rest).exp())


def sink_probabilities(call: Call, lse: Tensor) -> Tensor:
    assert call.sinks is not None
    return probabilities_of(call.sinks[:, None, None], lse)


def forward(*arguments: Any, visible: Tensor | None = None) -> tuple[Tensor, Tensor]:
    call = widened(Call(*arguments))
    logits = scores = scores_of(call, visible).values
    if call.sinks is not None:
        logits = torch.cat([scores, call.sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    lse = _split_lse(logits, call.batch_invariant)
    weights = probabilities_of(scores, lse) * dropout_gains(call, scores)
    return product(weights, call.value, call.batch_invariant), lse


def fp8_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    lead = len(Descales._fields)
    call = Call(*arguments[lead:])
    pairs = zip(call[:3], arguments[:lead], strict=True)
    return forward(*(dequantized(*pair, torch.float32) for pair in pairs), *call[3:])


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    mask_needs_grad: bool,
    *arguments: Any,
    visible: Tensor | None = None,
) -> tuple[Tensor, ...]:
    given = Call(*arguments)
    call = widened(given)
    grad_out = grad_out.to(call.query.dtype)
    scores, derivative, _ = scores_of(call, visible)
    probabilities, gains = probabilities_of(scores, lse), dropout_gains(call, scores)
    delta = product(grad_out[..., None, :], out[..., None])[..., 0, 0]
    delta = delta - (0 if grad_lse is None else grad_lse)
    delta = delta.where(lse[..., 1] != -math.inf, 0)[..., None]
    grad_scores = probabilities * (product(grad_out, call.value.mT) * gains - delta)
    if call.seed is not None and grad_lse is None:
        # See zero_saturated in csrc/attention/gradient.cuh.
        saturated = probabilities >= 1 - torch.finfo(out.dtype).eps / 8
        grad_scores = grad_scores.masked_fill(saturated, 0)
    grad_products = grad_scores * derivative * call.scale

    grad_mask = sink_terms = torch.zeros(())
    if mask_needs_grad and call.mask is not None:
        grad_mask = summed_for_mask(grad_scores, call)
    if call.sinks is not None:
        sink_terms = -(sink_probabilities(call, lse) * delta)[..., 0]
    return (
        product(grad_products, call.key),
        summed_over_groups(product(grad_products.mT, call.query), given),
        summed_over_groups(product((probabilities * gains).mT, grad_out), given),
        grad_mask,
        sink_terms,
    )


def _weights(lses: Tensor) -> tuple[Tensor, Tensor]:
    """Each part's weight in each row, (parts, rows, 1), and the rows' LSE."""
    lse = _split_lse(lses.T)
    return probabilities_of(lses.T, lse).T[..., None], lse.sum(-1)


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    weights, lse = _weights(lses)
    return (weights * outs.where(weights != 0, 0)).sum(0), lse


def merge_backward(
    grad_out: Tensor, grad_lse: Tensor, outs: Tensor, lses: Tensor
) -> tuple[Tensor, Tensor]:
    weights = _weights(lses)[0]
    dots = (outs.where(weights != 0, 0).to(lses.dtype) * grad_out).sum(-1, keepdim=True)
    grad_lses = weights * (dots - (weights * dots).sum(0) + grad_lse[:, None])
    return weights * grad_out, grad_lses.where(weights != 0, 0)[..., 0]
