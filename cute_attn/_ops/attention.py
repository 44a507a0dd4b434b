"""The attention ops, and their gradients.

Their `lse` is (batch, heads, queries, 2): two parts whose sum is the log-sum-exp. One float would
lose the logarithm of the sum beside a huge maximum.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cute_attn._ops.flops  # noqa: F401  (registers the formulas)
from cute_attn import _torch
from cute_attn._call import BACKWARD_LEAD, TENSOR_COUNT, Call, Descales, Packing, Sparsity
from cute_attn._ops import batching, fakes, seeds
from cute_attn._ops.registration import Kernel, complete, complete_for_inference, needs_graph
from cute_attn._ops.summary import with_summary
from cute_attn._reference import caches, dense, ragged, sparse

FORWARD = torch.ops.cute_attn.forward.default
BACKWARD = torch.ops.cute_attn.backward.default
PACKED_FORWARD = torch.ops.cute_attn.varlen_forward.default
PACKED_BACKWARD = torch.ops.cute_attn.varlen_backward.default
SPARSE_FORWARD = torch.ops.cute_attn.sparse_forward.default
SPARSE_BACKWARD = torch.ops.cute_attn.sparse_backward.default
FP8_FORWARD = torch.ops.cute_attn.fp8_forward.default
CACHED = torch.ops.cute_attn.cached.default
PAGED = torch.ops.cute_attn.paged.default
_SEED = Call._fields.index("seed")  # It is the last of the released tensors.
_LATER = Call._fields.index("batch_invariant")


def _is_recorded(*tensors: Any) -> bool:
    """Whether autograd, a compiler or a transform is looking on."""
    return torch.compiler.is_compiling() or _torch.is_transformed() or needs_graph(*tensors)


def infers(call: Call) -> bool:
    """Whether the output can do without the LSE and autograd's Python layer, half the host time."""
    return call.query.is_cuda and not _is_recorded(*call[:TENSOR_COUNT])


def output(call: Call, sparsity: Sparsity | None) -> Tensor:
    if sparsity:
        return sparse_forward(*sparsity, *call)[0]
    if not infers(call):
        return forward(*with_summary(call))[0]
    out: Tensor = _infer(*call)
    return out


def output_and_lse(call: Call, sparsity: Sparsity | None = None) -> tuple[Tensor, Tensor]:
    out, lse = sparse_forward(*sparsity, *call) if sparsity else forward(*with_summary(call))
    return out, whole_lse(call, lse)


def explain(
    call: Call, sparsity: Sparsity | None, mask_needs_grad: bool = False, infers: bool = False
) -> dict[str, Any]:
    """The plans and the copies of a call on CUDA."""
    arguments = mask_needs_grad, *call[:_LATER], infers, *call[_LATER:], *(sparsity or ())
    return dict(json.loads(torch.ops.cute_attn.explain(*arguments)))


def whole_lse(call: Call, lse: Tensor) -> Tensor:
    if call.sinks is not None and call.key.shape[2] == 0:  # No kernel has run.
        return call.sinks[:, None].expand(lse.shape[:3]).clone()
    return lse.sum(-1)


def split_lse(lse: Tensor) -> Tensor:
    """For a backward whose LSE came from elsewhere. Far from 0 the kernels want it as the shift."""
    shift = lse.where((lse.abs() > 128) & lse.isfinite(), 0)
    return torch.stack([shift, lse - shift], dim=-1)


def with_determinism(call: Call) -> Call:
    """With torch's setting, where the caller left determinism to it."""
    if call.deterministic is not None:
        return call
    return call._replace(deterministic=torch.are_deterministic_algorithms_enabled())


def _save(lead: int, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """A Packing or a Sparsity may lead the Call. Each starts with its two tensors."""
    leading, call = inputs[:lead], Call(*inputs[lead:])
    ctx.save_for_backward(*output, *call[:_SEED], call.summary, *leading[:2])
    # The seed is kept apart from the saved tensors, which checkpointing replaces by recomputed
    # ones. A seed that was drawn again would not go with an output that was kept.
    ctx.options, ctx.longest = call._replace(summary=None)[_SEED:], leading[2:]
    ctx.set_materialize_grads(False)
    if call.seed is not None:
        seeds.forbid_redrawing(lead + _SEED)


def _differentiate(
    backward: Kernel, ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call = with_determinism(Call(*tensors[:_SEED], *ctx.options)._replace(summary=tensors[_SEED]))
    leading = (*tensors[_SEED + 1 :], *ctx.longest)
    needs_grad = Call(*ctx.needs_input_grad[len(leading) :])
    *grads, grad_mask, sink_terms = backward(
        *leading,
        torch.zeros_like(out) if grad_out is None else grad_out,
        None if grad_lse is None else grad_lse[..., 1],  # The other part counts as a constant.
        *(out, lse, needs_grad.mask, *call),
    )
    grad_sinks = sink_terms.sum((0, 2)) if needs_grad.sinks else None
    of_tensors = (*grads, grad_mask if needs_grad.mask else None, None, grad_sinks)
    return (None,) * len(leading) + of_tensors + (None,) * len(ctx.options)


def _complete_both(lead: int, ops: Sequence[Any], references: Sequence[Kernel]) -> list[Kernel]:
    """For a forward op and its backward op, in which `lead` more arguments come first."""
    backward = complete(ops[1], fakes.after(lead, fakes.backward), references[1])
    gradient = partial(_save, lead), partial(_differentiate, backward)
    return [complete(ops[0], fakes.after(lead, fakes.forward), references[0], *gradient), backward]


forward, backward = _complete_both(0, (FORWARD, BACKWARD), (dense.forward, dense.backward))
batching.register(FORWARD, 0)
batching.register(BACKWARD, BACKWARD_LEAD)
packed_forward, _ = _complete_both(
    len(Packing._fields),
    (PACKED_FORWARD, PACKED_BACKWARD),
    (ragged.packed_forward, ragged.packed_backward),
)
sparse_forward, _ = _complete_both(
    len(Sparsity._fields), (SPARSE_FORWARD, SPARSE_BACKWARD), (sparse.forward, sparse.backward)
)
batching.register_sparse(SPARSE_FORWARD, 0)
batching.register_sparse(SPARSE_BACKWARD, BACKWARD_LEAD)
_infer = complete_for_inference(
    torch.ops.cute_attn.infer.default, lambda *arguments: fakes.forward(*arguments)[0]
)

complete_for_inference(
    FP8_FORWARD, fakes.after(len(Descales._fields), fakes.forward), dense.fp8_forward
)
complete_for_inference(CACHED, fakes.cached, caches.cached)
complete_for_inference(PAGED, fakes.paged, caches.paged)
