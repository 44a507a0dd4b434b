"""How `vmap` runs an attention op: as one larger batch where it can, else sample by sample."""

from typing import Any

import torch
from torch import Tensor

from cute_attn._call import Call


def _fits_one_batch(call: Call, dims: Call) -> bool:
    mask_folds = call.mask is None or dims.mask is not None or call.mask.shape[0] == 1
    # Dropout depends on the batch index, which would defeat randomness="same".
    return mask_folds and call.seed is None and dims.sinks is None


def register(op: Any, start: int) -> None:
    """For an op whose arguments from `start` on are a Call, and whose results lead with a batch."""

    def rule(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        size = info.batch_size
        stacked = [
            x
            if not isinstance(x, Tensor)
            else x.expand(size, *x.shape)
            if dim is None
            else x.movedim(dim, 0)
            for x, dim in zip(arguments, dims, strict=True)
        ]
        call = Call(*arguments[start:])
        if _fits_one_batch(call, Call(*dims[start:])):
            flat: list[Any] = [x.flatten(0, 1) if isinstance(x, Tensor) else x for x in stacked]
            folded = Call(*flat[start:])
            slopes = None if folded.slopes is None else folded.slopes.contiguous()
            results = op(*flat[:start], *folded._replace(slopes=slopes, sinks=call.sinks))
            results = [x.unflatten(0, (size, x.shape[0] // size)) for x in results]
        else:
            samples = [op(*(_sample(x, i) for x in stacked)) for i in range(size)]
            results = [torch.stack(parts) for parts in zip(*samples, strict=True)]
        return tuple(results), (0,) * len(results)

    torch.library.register_vmap(op, rule)


def _sample(argument: Any, index: int) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument[index].contiguous() if argument.dim() <= 3 else argument[index]
