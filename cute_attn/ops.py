"""The attention ops that csrc/api defines, completed with what torch's machinery needs of them.

Their `lse` is (batch, heads, queries, 2): two parts whose sum is the log-sum-exp. One float would
lose the logarithm of the sum beside a huge maximum.
"""

from typing import Any

import torch
from torch import Tensor

import cute_attn.flops  # noqa: F401  (registers the formulas)
from cute_attn import batching, options, ragged_reference, reference, seeds
from cute_attn.call import TENSOR_COUNT, Call, Packing, working_dtype
from cute_attn.registration import complete, complete_for_inference, is_transformed, needs_graph
from cute_attn.shapes import are_folded

FORWARD = torch.ops.cute_attn.forward.default
BACKWARD = torch.ops.cute_attn.backward.default
PACKED_FORWARD = torch.ops.cute_attn.varlen_forward.default
PACKED_BACKWARD = torch.ops.cute_attn.varlen_backward.default
CACHED = torch.ops.cute_attn.cached.default
_INFER = torch.ops.cute_attn.infer.default
_PLAIN = torch.ops.cute_attn.plain.default
_SEED = Call._fields.index("seed")  # It is the last of the tensors.


def _is_recorded(*tensors: Any) -> bool:
    """Whether autograd, a compiler or a transform is looking on."""
    return torch.compiler.is_compiling() or is_transformed() or needs_graph(*tensors)


def plain_inference(
    query: Any, key: Any, value: Any, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor | None:
    """The commonest call, at the least host time; None if these tensors need more care."""
    if not (
        type(query) is type(key) is type(value) is Tensor
        and query.is_cuda is key.is_cuda is value.is_cuda is True
        and not _is_recorded(query, key, value)
        and not torch._C._is_any_autocast_enabled()
    ):
        return None
    try:
        if not are_folded(query.shape, key.shape, value.shape, enable_gqa):
            return None
        out: Tensor = _PLAIN._op(
            query, key, value, options.checked_scale(scale, query), bool(is_causal)
        )
    except RuntimeError:
        options.checked_operands(query, key, value, None)  # It explains a mistake better.
        raise
    return out


def infers(call: Call) -> bool:
    """Whether the output can do without the LSE and autograd's Python layer, half the host time."""
    return call.query.is_cuda and not _is_recorded(*call[:TENSOR_COUNT])


def output(call: Call) -> Tensor:
    if not infers(call):
        return forward(*call)[0]
    out: Tensor = _INFER(*call)
    return out


def output_and_lse(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = forward(*call)
    return out, whole_lse(call, lse)


def whole_lse(call: Call, lse: Tensor) -> Tensor:
    if call.sinks is not None and call.key.shape[2] == 0:  # No kernel has run.
        return call.sinks[:, None].expand(lse.shape[:3]).clone()
    return lse.sum(-1)


def split_lse(lse: Tensor) -> Tensor:
    """For a backward whose LSE came from elsewhere. Far from 0 the kernels want it as the shift."""
    shift = lse.where((lse.abs() > 128) & lse.isfinite(), 0)
    return torch.stack([shift, lse - shift], dim=-1)


def settled(call: Call) -> Call:
    """With torch's setting, where the caller left determinism to it."""
    if call.deterministic is not None:
        return call
    return call._replace(deterministic=torch.are_deterministic_algorithms_enabled())


def _empty_in_order_of(like: Tensor, dim: int) -> Tensor:
    """As csrc/api/tensors.cpp allocates: dims in the order of `like`'s, broadcast ones first."""
    strides = like.stride()
    order = sorted(range(3), key=lambda i: (bool(strides[i] != 0), -strides[i]))
    return torch.empty_permuted(
        (*like.shape[:3], dim), (*order, 3), dtype=like.dtype, device=like.device
    )


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    lse = query.new_empty((*query.shape[:3], 2), dtype=working_dtype(query))
    return _empty_in_order_of(query, value.shape[3]), lse


def _fake_backward(
    grad_out: Tensor, grad_lse: Any, out: Tensor, lse: Tensor, mask_needs_grad: bool, *rest: Any
) -> tuple[Tensor, ...]:
    call = Call(*rest)
    has_grad_mask = mask_needs_grad and call.mask is not None
    return (
        *(_empty_in_order_of(x, x.shape[3]) for x in (call.query, call.key, call.value)),
        call.mask.new_empty(call.mask.shape)  # type: ignore[union-attr]
        if has_grad_mask
        else out.new_empty((0, 0, 0, 0)),
        lse.new_empty((*lse.shape[:2], 0 if call.sinks is None else lse.shape[2])),
    )


def _after_packing(fake: Any) -> Any:
    return lambda *arguments: fake(*arguments[len(Packing._fields) :])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    packing, call = inputs[: -len(Call._fields)], inputs[-len(Call._fields) :]
    ctx.save_for_backward(*output, *call[:_SEED], *packing[:2])
    # The seed is kept apart from the saved tensors, which checkpointing replaces by recomputed
    # ones. A seed that was drawn again would not go with an output that was kept.
    ctx.options, ctx.longest = call[_SEED:], packing[2:]
    ctx.set_materialize_grads(False)
    if call[_SEED] is not None:
        seeds.forbid_redrawing(len(packing) + _SEED)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = settled(Call(*tensors[:_SEED], *ctx.options))
    packing = (*tensors[_SEED:], *ctx.longest)
    needs_grad = Call(*ctx.needs_input_grad[len(packing) :])
    *grads, grad_mask, sink_terms = (packed_backward if packing else backward)(
        *packing,
        torch.zeros_like(out) if grad_out is None else grad_out,
        None if grad_lse is None else grad_lse[..., 1],  # The other part counts as a constant.
        *(out, lse, needs_grad.mask, *call),
    )
    grad_sinks = sink_terms.sum((0, 2)) if needs_grad.sinks else None
    of_tensors = (*grads, grad_mask if needs_grad.mask else None, None, grad_sinks)
    return (None,) * len(packing) + of_tensors + (None,) * len(ctx.options)


forward = complete(FORWARD, _fake_forward, reference.forward, _save, _differentiate)
backward = complete(BACKWARD, _fake_backward, reference.backward)
batching.register(FORWARD)
batching.register(BACKWARD)
packed_forward = complete(
    PACKED_FORWARD,
    _after_packing(_fake_forward),
    ragged_reference.packed_forward,
    _save,
    _differentiate,
)
packed_backward = complete(
    PACKED_BACKWARD, _after_packing(_fake_backward), ragged_reference.packed_backward
)
complete_for_inference(_INFER, lambda *arguments: _fake_forward(*arguments)[0])
complete_for_inference(_PLAIN, lambda *arguments: _fake_forward(*arguments)[0])
complete_for_inference(
    CACHED, lambda counts, pages, key, value, *call: _fake_forward(*call), ragged_reference.cached
)
