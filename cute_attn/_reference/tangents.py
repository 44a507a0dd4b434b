"""The tangents of the ops on dense tensors; csrc/attention/tangent.cuh has the formulas."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_attn._call import TANGENT_LEAD, Call, Direction
from cute_attn._reference import dense
from cute_attn._reference.dense import product


class _FirstOrder(NamedTuple):
    call: Call  # It is widened, and so is the direction.
    direction: Direction
    scores: dense.Scores
    tangent_products: Tensor
    probabilities: Tensor
    tangent_probabilities: Tensor
    tangent_lse: Tensor
    gains: Tensor | float

    @staticmethod
    def of(call: Call, given: Direction, lse: Tensor, visible: Tensor | None) -> "_FirstOrder":
        wide = dense.widened(call._replace(query=given.query, key=given.key, value=given.value))
        call, direction = dense.widened(call), Direction(*wide[:3], *given[3:])
        scores = dense.scores_of(call, visible)
        probabilities = dense.probabilities_of(scores.values, lse)
        tangent_products = call.scale * (
            product(direction.query, call.key.mT) + product(call.query, direction.key.mT)
        )
        tangent_scores = tangent_products * scores.derivative
        if direction.mask is not None:
            tangent_scores = tangent_scores + dense.for_each_entry(direction.mask, call)
        tangent_lse = _row_sums(probabilities, tangent_scores)
        if call.sinks is not None and direction.sinks is not None:
            tangent_lse += dense.sink_probabilities(call, lse) * direction.sinks[..., None]
        return _FirstOrder(
            call, direction, scores, tangent_products, probabilities,
            probabilities * (tangent_scores - tangent_lse), tangent_lse,
            dense.dropout_gains(call, probabilities),
        )  # fmt: skip

    def results(self) -> tuple[Tensor, Tensor]:
        out = product(self.tangent_probabilities * self.gains, self.call.value)
        out += product(self.probabilities * self.gains, self.direction.value)
        return out, torch.cat([torch.zeros_like(self.tangent_lse), self.tangent_lse], dim=-1)


def _row_sums(left: Tensor, right: Tensor) -> Tensor:
    return product(left[..., None, :], right[..., None])[..., 0]


def tangent(*arguments: Any, visible: Tensor | None = None) -> tuple[Tensor, Tensor]:
    *direction, _, lse = arguments[:TANGENT_LEAD]
    call = Call(*arguments[TANGENT_LEAD:])
    return _FirstOrder.of(call, Direction(*direction), lse, visible).results()


def backward_tangent(*arguments: Any, visible: Tensor | None = None) -> tuple[Tensor, ...]:
    count = len(Direction._fields)
    grad_out, grad_lse, _, lse, mask_needs_grad, *rest = arguments[count:]
    given = Call(*rest)
    first = _FirstOrder.of(given, Direction(*arguments[:count]), lse, visible)
    call, direction, scores, tangent_products, p, tp, tangent_lse, gains = first
    grad_out = grad_out.to(p.dtype)

    dp, tdp = (product(grad_out, x.mT) * gains for x in (call.value, direction.value))
    delta = _row_sums(p, dp) - (0 if grad_lse is None else grad_lse[..., None])
    delta = delta.where(lse[..., 1:] != -torch.inf, 0)
    tangent_delta = _row_sums(tp, dp) + _row_sums(p, tdp)
    ds, tds = p * (dp - delta), tp * (dp - delta) + p * (tdp - tangent_delta)
    of_mask = dense.summed_for_mask(tds, call) if mask_needs_grad else torch.zeros(())
    sink_terms = torch.zeros(())
    if call.sinks is not None:
        centered = (0 if direction.sinks is None else direction.sinks[..., None]) - tangent_lse
        sink_terms = -(dense.sink_probabilities(call, lse) * (centered * delta + tangent_delta))[
            ..., 0
        ]

    ds = ds * scores.derivative * call.scale
    tds = tds * scores.derivative * call.scale + ds * scores.curvature * tangent_products
    return (
        product(tds, call.key) + product(ds, direction.key),
        dense.summed_over_groups(
            product(tds.mT, call.query) + product(ds.mT, direction.query), given
        ),
        dense.summed_over_groups(product((tp * gains).mT, grad_out), given),
        of_mask,
        sink_terms,
        *first.results(),
    )
