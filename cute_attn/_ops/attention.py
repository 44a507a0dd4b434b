"""The attention ops, and the ways to call them.

Their `lse` is (batch, heads, queries, 2): two parts whose sum is the log-sum-exp. One float would
lose the logarithm of the sum beside a huge maximum.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import cute_attn._ops.flops  # noqa: F401  (registers the formulas)
from cute_attn import _torch
from cute_attn._call import (
    BACKWARD_LEAD,
    BACKWARD_TANGENT_LEAD,
    TANGENT_LEAD,
    TENSOR_COUNT,
    Call,
    Descales,
    Packing,
    Sparsity,
)
from cute_attn._ops import batching, fakes
from cute_attn._ops.derivatives import Differentiable, Four
from cute_attn._ops.registration import complete_for_inference, needs_graph
from cute_attn._ops.summary import with_summary
from cute_attn._reference import caches, dense, ragged, sparse, tangents

FORWARD = torch.ops.cute_attn.forward.default
BACKWARD = torch.ops.cute_attn.backward.default
PACKED_FORWARD = torch.ops.cute_attn.varlen_forward.default
PACKED_BACKWARD = torch.ops.cute_attn.varlen_backward.default
SPARSE_FORWARD = torch.ops.cute_attn.sparse_forward.default
SPARSE_BACKWARD = torch.ops.cute_attn.sparse_backward.default
FP8_FORWARD = torch.ops.cute_attn.fp8_forward.default
CACHED = torch.ops.cute_attn.cached.default
PAGED = torch.ops.cute_attn.paged.default
_STARTS = Four(0, BACKWARD_LEAD, TANGENT_LEAD, BACKWARD_TANGENT_LEAD)  # Of the Call, in each op.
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


def _register(
    prefix: str, lead: int, references: Four, batch: Callable[[Any, int], None]
) -> Differentiable:
    ops = Four(*(getattr(torch.ops.cute_attn, prefix + name).default for name in Four._fields))
    for op, start in zip(ops, _STARTS, strict=True):
        batch(op, start)
    return Differentiable(lead, ops, references)


_ON_DENSE = Four(dense.forward, dense.backward, tangents.tangent, tangents.backward_tangent)
_ON_PACKED = Four(
    ragged.packed_forward,
    ragged.packed_backward,
    ragged.packed_tangent,
    ragged.packed_backward_tangent,
)
_ON_SPARSE = Four(*map(sparse.under_mask, _ON_DENSE, _STARTS))

_dense = _register("", 0, _ON_DENSE, batching.register)
forward, backward = _dense.forward, _dense.backward
packed_forward = _register(
    "varlen_", len(Packing._fields), _ON_PACKED, batching.register_packed
).forward
sparse_forward = _register(
    "sparse_", len(Sparsity._fields), _ON_SPARSE, batching.register_sparse
).forward
_infer = complete_for_inference(
    torch.ops.cute_attn.infer.default, lambda *arguments: fakes.forward(*arguments)[0]
)

complete_for_inference(
    FP8_FORWARD, fakes.after(len(Descales._fields), fakes.forward), dense.fp8_forward
)
complete_for_inference(CACHED, fakes.cached, caches.cached)
complete_for_inference(PAGED, fakes.paged, caches.paged)
