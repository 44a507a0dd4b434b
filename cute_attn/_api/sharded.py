"""`sdpa` on DTensors: each device attends within its own batch entries and heads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from cute_attn._api.options import Options
from cute_attn._sparse.mask import SparseMask

_BATCH, _HEADS = 0, 1
_OF_HEADS = ("alibi_slopes", "sinks", "q_descale", "k_descale", "v_descale")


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
    """This device's shard of a tensor that broadcasts to `rank` dims, the first batch and heads."""
    if tensor is None or (type(tensor) is not Tensor and hasattr(tensor, "variant")):
        return tensor  # A CausalBias is the same for all.
    if isinstance(tensor, SparseMask):
        return replace(tensor, blocks=_local(tensor.blocks, rank, mesh, kept))
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    placements: list[Placement] = []
    of_gradient: list[Placement] = []
    for placement in kept:
        dim = placement.dim - (rank - tensor.dim()) if isinstance(placement, Shard) else -1
        is_split = dim >= 0 and tensor.shape[dim] > 1
        placements.append(Shard(dim) if is_split else Replicate())
        # What all shards have in common gets a term of its gradient from each.
        of_gradient.append(Partial() if placement.is_shard() and not is_split else placements[-1])
    return tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)


def on_shards(
    attend: Callable[..., Any],
    query: DTensor,
    key: Any,
    value: Any,
    mask: Any,
    bias: Any,
    options: Options,
) -> Tensor | tuple[Tensor, Tensor]:
    """Ordinary tensors among the arguments count as replicated."""
    if not query.dim() == key.dim() == value.dim() == 4:
        raise ValueError("cute_attn: DTensors must be (batch, heads, rows, dim)")
    mesh, kept = query.device_mesh, _kept_placements(query, key, value)
    of_heads = {
        name: _local(x, 2, mesh, kept)
        for name, x in options._asdict().items()
        if name in _OF_HEADS and isinstance(x, Tensor)
    }
    found = attend(
        *(_local(x, 4, mesh, kept) for x in (query, key, value, mask, bias)),
        options._replace(**of_heads),
    )
    if options.return_lse:
        out, lse = (DTensor.from_local(x, mesh, kept, run_check=False) for x in found)
        return out, lse
    return DTensor.from_local(found, mesh, kept, run_check=False)
