"""`merge`, which combines attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_attn._call import working_dtype
from cute_attn._ops import merge as op


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """The output and LSE over all the keys, from those over each part of them. Differentiable.

    Args:
        outs: each part's output, (..., queries, dim_v); or all of them stacked along a first dim.
        lses: each part's LSE, (..., queries), likewise. Where one is -inf, its output is ignored.
    """
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"cute_attn: merge got {len(outs)} outputs and {len(lses)} LSEs")
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    if outs.shape[:-1] != lses.shape or outs.device != lses.device:
        raise ValueError(
            f"cute_attn: outputs of {tuple(outs.shape[1:])} on {outs.device} need LSEs of "
            f"{tuple(outs.shape[1:-1])} there, not {tuple(lses.shape[1:])} on {lses.device}"
        )
    parts, rows = len(lses), lses[0].numel()
    out, lse = op.forward(
        outs.reshape(parts, rows, outs.shape[-1]), lses.reshape(parts, rows).to(working_dtype(outs))
    )
    return out.view(outs.shape[1:]), lse.view(lses.shape[1:])


def _stacked(name: str, parts: Sequence[Tensor] | Tensor) -> Tensor:
    if not isinstance(parts, Tensor):
        kinds = [(tuple(part.shape), part.dtype, part.device) for part in parts]
        if any(kind != kinds[0] for kind in kinds):
            raise ValueError(f"cute_attn: {name} differ in shape, dtype or device: {kinds}")
        parts = torch.stack(list(parts))
    if not parts.is_floating_point():
        raise TypeError(f"cute_attn: {name} are {parts.dtype}; floating types are accepted")
    return parts
