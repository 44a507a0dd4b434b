"""The mask that models get: eager attention's, but built only if a model computes with it.

Many models add the mask to scores of their own, slice it or join it to another. They need the
additive (batch, 1, queries, keys) tensor of eager attention. Most only hand it to the attention
function, which is faster without. A subclass serves both, with no list of which model does what.
"""

import math
from typing import Any

import torch
from torch import Tensor

from cute_attn._torch import base_of, count_of_writes, tree_map_only
from cute_attn.integrations.transformers.visibility import Offsets, Visibility

# These need no values. The first is any attribute, of which only those that are tensors do.
_QUESTIONS = {"__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "storage_offset"}
_QUESTIONS |= {"is_floating_point", "is_complex", "is_inference", "is_conj", "is_neg", "_is_view"}
_QUESTIONS |= {"untyped_storage"}  # torch.compile asks each input for it.
_MOVES = ("to", "contiguous", "detach")
_ARITHMETIC = ("add", "__add__", "__radd__", "mul", "__mul__", "__rmul__", "__eq__", "__lt__")


class LazyMask(Tensor):
    visibility: Visibility
    outline: Tensor  # It has the shape, dtype and device, and one element of storage.
    dense: Tensor | None
    # What the positions say, once they have been read: a tuple of their offsets, or of None.
    by_positions: tuple[Offsets | None] | None

    @staticmethod
    def of(visibility: Visibility, outline: Tensor) -> "LazyMask":
        mask = outline.as_subclass(LazyMask)
        mask.visibility, mask.outline = visibility, outline
        mask.dense = mask.by_positions = None
        return mask

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if args and isinstance(mask := args[0], LazyMask):
            if name in _QUESTIONS:
                answer = function(mask.outline, *args[1:], **kwargs)
                if not isinstance(answer, Tensor) or answer is base_of(mask.outline):
                    return answer
            elif not was_written(mask) and (view := _still_lazy(name, *args, **kwargs)) is not None:
                return view
            if torch.compiler.is_compiling() and name not in _ARITHMETIC:
                mask.dense = dense(mask)  # The function may write to it, or return a view of it.
        args, kwargs = tree_map_only(LazyMask, dense, (args, kwargs))
        return function(*args, **kwargs)


def outline(shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    """It holds NaN, so that code which reads a LazyMask past torch's functions cannot go unseen."""
    return torch.full((), math.nan, dtype=dtype, device=device).expand(shape)


def additive(visibility: Visibility, like: Tensor) -> Tensor:
    return torch.where(visibility.as_mask(like), like.new_zeros(()), torch.finfo(like.dtype).min)


def dense(mask: LazyMask) -> Tensor:
    if mask.dense is not None:
        return mask.dense
    if torch.compiler.is_compiling():  # A checkpointed layer may not change what it was given.
        return additive(mask.visibility, mask.outline)
    with torch.inference_mode(False):  # An inference tensor would not count its writes.
        mask.dense = additive(mask.visibility, mask.outline)
    return mask.dense


def was_written(mask: LazyMask) -> bool:
    """Whether a model may have changed the mask in place, which outdates its visibility."""
    return mask.dense is not None and (
        torch.compiler.is_compiling() or count_of_writes(mask.dense) > 0
    )


def _still_lazy(name: str, mask: LazyMask, *arguments: Any, **keywords: Any) -> LazyMask | None:
    """The result of a method that only moves the mask or drops its first rows, or else None.

    Checkpointing, FSDP and device maps do the first to every input, and Gemma 4 does the second.
    """
    if name == "__getitem__":
        return _sliced(mask, arguments[0])
    if name not in _MOVES or any(isinstance(x, LazyMask) for x in arguments):
        return None
    like = getattr(mask.outline[:1, :1, :1, :1], name)(*arguments, **keywords)
    if not like.is_floating_point():
        return None
    if (like.dtype, like.device) == (mask.outline.dtype, mask.outline.device):
        return mask
    state = mask.visibility, mask.by_positions
    visibility, by_positions = tree_map_only(Tensor, lambda x: x.to(like.device), state)
    moved = LazyMask.of(visibility, like.expand(mask.outline.shape))
    moved.by_positions = by_positions
    return moved


def _sliced(mask: LazyMask, index: Any) -> LazyMask | None:
    if not isinstance(index, tuple) or not all(x is ... or isinstance(x, slice) for x in index):
        return None
    like, visibility = mask.outline[index], mask.visibility
    if like.shape == mask.outline.shape:
        return mask
    keeps_last_rows = (
        len(index) == 4
        and index[0] == index[1] == index[3] == slice(None)
        and index[2].stop is index[2].step is None
    )
    if not keeps_last_rows or visibility.causal_align != "bottom_right" or visibility.offsets:
        return None
    rows = None if visibility.mask is None else visibility.mask[:, :, -like.shape[2] :]
    return LazyMask.of(Visibility(rows, *visibility[1:]), like)
