"""The derivatives of one kind of attention op, to the second order.

There are four ops: the forward, the backward, and the tangent of each. The backward's tangent is a
product with a Hessian, which is symmetric, so the same op also serves where reverse mode comes
second. `out` and `lse` are functions of the inputs, and these rules take them as such: they get no
gradient, and their tangents are not read.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_attn._call import BACKWARD_LEAD, TANGENT_LEAD, Call, Direction, with_determinism
from cute_attn._errors import UnsupportedError
from cute_attn._ops import fakes, seeds
from cute_attn._ops.registration import Kernel, Rules, complete

_SEED = Call._fields.index("seed")  # It is the last of the released tensors.
_DIRECTION = len(Direction._fields)
_THIRD_ORDER = "a third derivative is not supported"
_FORWARD_TWICE = "forward-mode AD over forward-mode AD is not supported; take one in reverse mode"


class Four(NamedTuple):
    forward: Any
    backward: Any
    tangent: Any
    backward_tangent: Any


def _direction(call: Call, query: Any, key: Any, value: Any, mask: Any, sinks: Any) -> Direction:
    """An absent tangent becomes a row of zeros that broadcasts."""
    query, key, value = (
        x.new_zeros(x.shape[3]).expand_as(x) if tangent is None else tangent.to(x.dtype)
        for x, tangent in zip(call[:3], (query, key, value), strict=True)
    )
    mask = None if mask is None or call.mask is None else mask.to(call.mask.dtype)
    sinks = None if sinks is None or call.sinks is None else sinks.to(call.sinks.dtype)
    return Direction(query, key, value, mask, sinks)


def _direction_of_tangents(call: Call, tangents: Call) -> Direction:
    if tangents.slopes is not None:
        raise UnsupportedError("cute_attn: alibi_slopes takes no tangent; detach it")
    sinks = None if tangents.sinks is None else tangents.sinks[:, None].expand(call.query.shape[:3])
    return _direction(call, *tangents[:4], sinks)


def _seeds(out: Tensor, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, Any]:
    """The other part of the LSE counts as a constant."""
    return (
        torch.zeros_like(out) if grad_out is None else grad_out,
        None if grad_lse is None else grad_lse[..., 1],
    )


def _for_call(results: Sequence[Tensor], needs_grad: Call) -> tuple[Any, ...]:
    """From a backward's results, the gradient of each argument in a Call."""
    *grads, grad_mask, sink_terms = results[:5]
    grad_sinks = sink_terms.sum((0, 2)) if needs_grad.sinks else None
    of_tensors = (*grads, grad_mask if needs_grad.mask else None, None, grad_sinks)
    return of_tensors + (None,) * (len(Call._fields) - len(of_tensors))


def _keep(ctx: Any, leading: Sequence[Any], own: Sequence[Any], call: Call) -> None:
    """A Packing or a Sparsity may lead the op's own arguments. Each starts with its two tensors."""
    ctx.save_for_backward(*own, *call[:_SEED], call.summary, *leading[:2])
    # The seed is kept apart from the saved tensors, which checkpointing replaces by recomputed
    # ones. A seed that was drawn again would not go with an output that was kept.
    ctx.options, ctx.longest = call._replace(summary=None)[_SEED:], leading[2:]
    ctx.set_materialize_grads(False)


def _kept(ctx: Any, count: int) -> tuple[tuple[Any, ...], Sequence[Any], Call]:
    saved = ctx.saved_tensors
    own, tensors = saved[:count], saved[count:]
    call = with_determinism(Call(*tensors[:_SEED], *ctx.options)._replace(summary=tensors[_SEED]))
    return (*tensors[_SEED + 1 :], *ctx.longest), own, call


def _nothing_flows(ctx: Any) -> tuple[None, ...]:
    return (None,) * len(ctx.needs_input_grad)


class Differentiable:
    """Registers four ops in which `lead` more arguments come first, and calls them."""

    def __init__(self, lead: int, ops: Four, references: Four) -> None:
        def register(name: str, rules: Rules) -> Kernel:
            fake: Callable[..., Any] = fakes.after(lead, getattr(fakes, name))
            return complete(getattr(ops, name), fake, getattr(references, name), rules)

        self._lead = lead
        self.forward = register(
            "forward", Rules(self._save_forward, self._pull_forward, self._push_forward)
        )
        self.backward = register(
            "backward", Rules(self._save_backward, self._pull_backward, self._push_backward)
        )
        self._tangent = register(
            "tangent", Rules(self._save_tangent, self._pull_tangent, _FORWARD_TWICE)
        )
        self._backward_tangent = register("backward_tangent", Rules.refusing(_THIRD_ORDER))

    def _split(self, arguments: Sequence[Any], own: int) -> tuple[Any, Any, Call]:
        start = self._lead + own
        return arguments[: self._lead], arguments[self._lead : start], Call(*arguments[start:])

    def _save_forward(self, ctx: Any, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
        leading, _, call = self._split(inputs, 0)
        _keep(ctx, leading, results, call)
        if call.seed is not None:
            seeds.forbid_redrawing(self._lead + _SEED)

    def _pull_forward(self, ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[Any, ...]:
        if grad_out is None and grad_lse is None:  # A double backward passes through.
            return _nothing_flows(ctx)
        leading, (out, lse), call = _kept(ctx, 2)
        needs_grad = Call(*ctx.needs_input_grad[self._lead :])
        results = self.backward(
            *leading, *_seeds(out, grad_out, grad_lse), out, lse, needs_grad.mask, *call
        )
        return (None,) * self._lead + _for_call(results, needs_grad)

    def _push_forward(self, inputs: Any, results: Any, tangents: Any) -> tuple[Tensor, ...]:
        leading, _, call = self._split(inputs, 0)
        direction = _direction_of_tangents(call, self._split(tangents, 0)[2])
        return self._tangent(*leading, *direction, *(x.detach() for x in results), *call)

    def _save_backward(self, ctx: Any, inputs: Sequence[Any], results: Any) -> None:
        leading, (*own, ctx.has_grad_mask), call = self._split(inputs, BACKWARD_LEAD)
        _keep(ctx, leading, own, call)

    def _pull_backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if all(x is None for x in grads):
            return _nothing_flows(ctx)
        leading, own, call = _kept(ctx, BACKWARD_LEAD - 1)
        query, key, value, mask, sinks = grads
        direction = _direction(call, query, key, value, mask if ctx.has_grad_mask else None, sinks)
        needs_grad = self._split(ctx.needs_input_grad, BACKWARD_LEAD)[2]
        *results, out, lse = self._backward_tangent(
            *leading, *direction, *own, needs_grad.mask, *call
        )
        of_own = (out, None if own[1] is None else lse[..., 1], None, None, None)
        return (None,) * self._lead + of_own + _for_call(results, needs_grad)

    def _push_backward(self, inputs: Any, results: Any, tangents: Any) -> tuple[Tensor, ...]:
        leading, own, call = self._split(inputs, BACKWARD_LEAD)
        _, (of_grad_out, of_grad_lse, *_), of_call = self._split(tangents, BACKWARD_LEAD)
        terms = []
        if of_grad_out is not None or of_grad_lse is not None:
            grad_out = torch.zeros_like(own[0]) if of_grad_out is None else of_grad_out
            terms.append(self.backward(*leading, grad_out, of_grad_lse, *own[2:], *call))
        if not terms or any(x is not None for x in of_call):
            direction = _direction_of_tangents(call, of_call)
            terms.append(self._backward_tangent(*leading, *direction, *own, *call)[:5])
        return terms[0] if len(terms) == 1 else tuple(map(torch.add, *terms))

    def _save_tangent(self, ctx: Any, inputs: Sequence[Any], results: Any) -> None:
        _keep(ctx, *self._split(inputs, TANGENT_LEAD))

    def _pull_tangent(self, ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[Any, ...]:
        if grad_out is None and grad_lse is None:
            return _nothing_flows(ctx)
        leading, (*direction, out, lse), call = _kept(ctx, TANGENT_LEAD)
        _, needed, needs_grad = self._split(ctx.needs_input_grad, TANGENT_LEAD)
        needed = Direction(*needed[:_DIRECTION])
        own = *_seeds(out, grad_out, grad_lse), out, lse
        of_direction: Sequence[Any] = (None,) * _DIRECTION
        of_call: Sequence[Any] = (None,) * len(call)
        if any(needed):
            grads = self.backward(*leading, *own, needed.mask, *call)
            of_direction = [x if wanted else None for x, wanted in zip(grads, needed, strict=True)]
        if any(needs_grad):
            results = self._backward_tangent(*leading, *direction, *own, needs_grad.mask, *call)
            of_call = _for_call(results, needs_grad)
        return *(None,) * self._lead, *of_direction, None, None, *of_call
