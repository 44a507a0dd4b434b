"""Attention over several GPUs: on DTensors, and through torch's context-parallel ring."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental._context_parallel import _attention

from cute_attn import attention, ops
from cute_attn.call import OPEN, Call

_BATCH, _HEADS = 0, 1
_ENGINE: Any = _attention  # Its annotations describe aten's ops, not ours.


def _kept_placements(query: DTensor, key: Tensor, value: Tensor) -> list[Placement]:
    """Query's shards of batch and heads, where they are even. Anything else is gathered."""
    kept: list[Placement] = []
    parts = {_BATCH: 1, _HEADS: 1}
    for placement, size in zip(query.placements, query.device_mesh.shape, strict=True):
        dim = placement.dim if type(placement) is Shard else None
        if dim in parts and all(
            x.shape[dim] % (parts[dim] * size) == 0 or (x is not query and x.shape[dim] == 1)
            for x in (query, key, value)
        ):
            parts[dim] *= size
            kept.append(placement)
        else:
            kept.append(Replicate())
    return kept


def _local(tensor: Any, rank: int, mesh: DeviceMesh, kept: Sequence[Placement]) -> Any:
    """This device's share of a tensor that broadcasts to `rank` dims, the first batch and heads."""
    if tensor is None or (type(tensor) is not Tensor and hasattr(tensor, "variant")):
        return tensor  # A CausalBias is the same for all.
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    placements: list[Placement] = []
    of_gradient: list[Placement] = []
    for placement in kept:
        dim = placement.dim - (rank - tensor.dim()) if isinstance(placement, Shard) else -1
        is_split = dim >= 0 and tensor.shape[dim] > 1
        placements.append(Shard(dim) if is_split else Replicate())
        # What all shards share gets a term of its gradient from each.
        of_gradient.append(Partial() if placement.is_shard() and not is_split else placements[-1])
    return tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)


def sharded_sdpa(query: DTensor, key: Any, value: Any, attn_mask: Any, **keywords: Any) -> Any:
    """What `sdpa` does with a DTensor. Plain tensors among the arguments count as replicated."""
    if not query.dim() == key.dim() == value.dim() == 4:
        raise ValueError("cute_attn: DTensors must be (batch, heads, rows, dim)")
    mesh, kept = query.device_mesh, _kept_placements(query, key, value)
    for name in ("alibi_slopes", "sinks"):
        keywords[name] = _local(keywords[name], 2, mesh, kept)
    found = attention.sdpa(
        *(_local(x, 4, mesh, kept) for x in (query, key, value, attn_mask)), **keywords
    )
    if keywords["return_lse"]:
        return tuple(DTensor.from_local(x, mesh, kept, run_check=False) for x in found)
    return DTensor.from_local(found, mesh, kept, run_check=False)


def ring_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mesh: DeviceMesh,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    deterministic: bool | None = None,
) -> Tensor:
    """`sdpa` on a sequence that torch's `context_parallel` has sharded over a 1-d `mesh`.

    Takes and returns this rank's (batch, heads, rows, dim). Keys and values travel in torch's ring.
    """
    call, folding = attention.bind(
        query, key, value, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa,
        softcap=softcap, deterministic=deterministic,
    )  # fmt: skip
    out: Tensor = _Ring.apply(*call[:3], call[3:], mesh.get_group(), is_causal)
    return folding.unfold(out) if folding else out


@contextmanager
def _balanced(enabled: bool) -> Iterator[None]:
    """Whether the ring takes each rank to hold a piece from either end of the sequence."""
    before, _ENGINE._cp_options.enable_load_balance = (
        _ENGINE._cp_options.enable_load_balance,
        enabled,
    )
    try:
        yield
    finally:
        _ENGINE._cp_options.enable_load_balance = before


def _step(options: tuple[Any, ...], is_causal: bool, *tensors: Any) -> Call:
    return ops.settled(Call(*tensors, *options)._replace(right=0 if is_causal else OPEN))


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, options, group, is_causal = arguments

        def step(*own: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
            return ops.output_and_lse(_step(options, is_causal, *own))

        # Without a causal mask the order of the pieces does not matter, and torch wants none.
        balanced = is_causal and _ENGINE._cp_options.enable_load_balance
        with _balanced(balanced):
            out, lse = _ENGINE._templated_ring_attention(group, 2, step, *tensors, is_causal)
        ctx.save_for_backward(*tensors, out, lse)
        ctx.settings = options, group, is_causal, balanced
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        options, group, is_causal, balanced = ctx.settings

        def step(grad: Tensor, out: Tensor, logsumexp: Tensor, is_causal: bool, **own: Any) -> Any:
            call = _step(options, is_causal, own["query"], own["key"], own["value"])
            return ops.BACKWARD(grad, None, out, ops.split_lse(logsumexp), False, *call)[:3]

        with _balanced(balanced):
            grads = _ENGINE._templated_ring_attention_backward(
                group, 2, step, grad_out, "grad", *ctx.saved_tensors, is_causal
            )
        return *grads, None, None, None
