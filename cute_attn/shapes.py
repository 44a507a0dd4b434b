"""Checks a call's tensors, and brings them to the (batch, heads, rows, dim) that the ops take."""

import math

import torch
from torch import Tensor

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def _each(attribute: str, *tensors: Tensor) -> str:
    def show(value: object) -> object:
        return tuple(value) if isinstance(value, torch.Size) else value

    pairs = zip(("query", "key", "value"), tensors, strict=True)
    return ", ".join(f"{name} {show(getattr(tensor, attribute))}" for name, tensor in pairs)


def check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Raises unless the three have one floating dtype and one device."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        kinds = ", ".join(type(operand).__name__ for operand in (query, key, value))
        raise TypeError(f"cute_attn: query, key and value must be tensors, but are {kinds}")
    dtype = query.dtype
    if dtype not in _DTYPES or key.dtype != dtype or value.dtype != dtype:
        found = _each("dtype", query, key, value)
        raise TypeError(f"cute_attn: the dtypes must be the same floating type, but are: {found}")
    device = query.device
    if key.device != device or value.device != device:
        found = _each("device", query, key, value)
        raise ValueError(f"cute_attn: the devices must be the same, but are: {found}")
    if not (query.is_cuda or query.is_cpu or query.is_meta):
        raise ValueError(f"cute_attn: query is on {device}; CUDA and CPU tensors are accepted")
    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError("cute_attn: nested tensors are not supported; pad them")


def as_batches_of_heads(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...] | None]:
    """The three as 4-d tensors of one batch size, with one count of K/V heads that divides query's.

    Also returns the leading dims of the result, or None if the tensors had that form already.
    """
    q, k, v = query.shape, key.shape, value.shape

    def refuse(reason: str) -> ValueError:
        return ValueError(f"cute_attn: {reason}; shapes: {_each('shape', query, key, value)}")

    if len(q) < 2 or len(k) < 2 or len(v) < 2:
        raise refuse("each tensor needs at least 2 dims")
    if q[-1] != k[-1] or q[-1] == 0:
        raise refuse("query and key need the same head dim, of at least 1")
    if k[-2] != v[-2]:
        raise refuse("key and value need the same length")
    if (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0))
    ):
        return query, key, value, None

    heads, key_heads, value_heads = (shape[-3] if len(shape) > 2 else 1 for shape in (q, k, v))
    if enable_gqa:
        if any(count == 0 or heads % count for count in (key_heads, value_heads)):
            raise refuse("the head counts of key and value must divide query's")
    else:
        if heads == 1:
            heads = value_heads if key_heads == 1 else key_heads
        if any(count != 1 and count != heads for count in (key_heads, value_heads)):
            raise refuse("the head counts must be equal or 1, unless enable_gqa=True")
    try:
        batch = tuple(torch.broadcast_shapes(q[:-3], k[:-3], v[:-3]))
    except RuntimeError:
        raise refuse("the batch dims do not broadcast") from None

    kv_heads = key_heads if key_heads == value_heads else math.lcm(key_heads, value_heads)
    leading = (*batch, heads) if max(len(q), len(k), len(v)) > 2 else ()
    return (
        _with_heads(fold_batch(query, batch), heads),
        _with_heads(fold_batch(key, batch), kv_heads),
        _with_heads(fold_batch(value, batch), kv_heads),
        leading,
    )


def fold_batch(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Broadcasts the dims before the last three to `batch`, and merges them into one."""
    inner = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[1] == heads:
        return tensor
    if tensor.shape[1] == 1:
        return tensor.expand(-1, heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
