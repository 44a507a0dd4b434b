"""How `vmap` runs an attention op: as one larger batch where it can, else sample by sample."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_attn._call import Call


def _fits_one_batch(call: Call, dims: Call) -> bool:
    mask_folds = call.mask is None or dims.mask is not None or call.mask.shape[0] == 1
    # Dropout depends on the batch index, which would defeat randomness="same".
    return mask_folds and call.seed is None and dims.sinks is None


def _stacked(size: int, argument: Any, dim: int | None) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.expand(size, *argument.shape) if dim is None else argument.movedim(dim, 0)


def _sample(argument: Any, index: int) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument[index].contiguous() if argument.dim() <= 3 else argument[index]


def _sample_by_sample(op: Any, size: int, stacked: Sequence[Any]) -> tuple[Any, Any]:
    samples = [op(*(_sample(x, i) for x in stacked)) for i in range(size)]
    results = tuple(torch.stack(parts) for parts in zip(*samples, strict=True))
    return results, (0,) * len(results)


def _rule(op: Any, start: int, info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    # A summary is that of one sample's mask.
    arguments = *arguments[:start], *Call(*arguments[start:])._replace(summary=None)
    dims = *dims[:start], *Call(*dims[start:])
    size, call = info.batch_size, Call(*arguments[start:])
    stacked = [_stacked(size, *pair) for pair in zip(arguments, dims, strict=True)]
    if not _fits_one_batch(call, Call(*dims[start:])):
        return _sample_by_sample(op, size, stacked)
    flat: list[Any] = [x.flatten(0, 1) if isinstance(x, Tensor) else x for x in stacked]
    folded = Call(*flat[start:])
    slopes = None if folded.slopes is None else folded.slopes.contiguous()
    results = op(*flat[:start], *folded._replace(slopes=slopes, sinks=call.sinks))
    return tuple(x.unflatten(0, (size, x.shape[0] // size)) for x in results), (0,) * len(results)


def register(op: Any, start: int) -> None:
    """For an op whose arguments from `start` on are a Call, and whose results lead with a batch."""
    torch.library.register_vmap(op, partial(_rule, op, start))


def register_packed(op: Any, start: int) -> None:
    """For an op on packed sequences, whose offsets do not fold into one batch."""

    def rule(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        stacked = [_stacked(info.batch_size, *pair) for pair in zip(arguments, dims, strict=True)]
        return _sample_by_sample(op, info.batch_size, stacked)

    torch.library.register_vmap(op, rule)


def register_sparse(op: Any, start: int) -> None:
    """For an op that has a Sparsity before the arguments that `register` takes."""

    def run(patterns: Tensor, blocks: Tensor, *rest: Any) -> Any:
        return op(blocks.contiguous(), patterns, *rest)

    def rule(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        size = info.batch_size
        blocks, patterns, *rest = (
            _stacked(size, *pair) for pair in zip(arguments, dims, strict=True)
        )
        if dims[1] is not None:
            return _sample_by_sample(run, size, [patterns, blocks, *rest])
        blocks = blocks.expand(*rest[start].shape[:2], -1, -1, -1)
        shared = partial(run, arguments[1])
        return _rule(shared, 1 + start, info, (0, *dims[2:]), blocks, *arguments[2:])

    torch.library.register_vmap(op, rule)
