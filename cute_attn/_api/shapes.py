"""Checks a call's shapes, and brings its tensors to the (batch, heads, rows, dim) of the ops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cute_attn import _torch


@dataclass(frozen=True)
class Folding:
    """Merges the dims before the heads into one batch dim, and restores them."""

    batch: tuple[int, ...]
    order: tuple[int, ...]  # In which the batch dims are merged, outermost first.
    has_heads: bool = True

    @staticmethod
    def of_batch(size: int) -> "Folding":
        return Folding((size,), (0,))

    def fold(self, tensor: Tensor, broadcast: bool = True) -> Tensor:
        shape = _with_rank(tensor.shape, len(self.batch) + 3)
        batch, inner = self.batch if broadcast else shape[:-3], shape[-3:]
        ordered = tensor.expand(*batch, *inner).permute(*self.order, -3, -2, -1)
        return ordered.reshape(math.prod(batch), *inner)

    def unfold(self, tensor: Tensor) -> Tensor:
        if not self.has_heads:
            return tensor[0, 0]
        ordered = tensor.reshape(*[self.batch[i] for i in self.order], *tensor.shape[1:])
        return ordered.movedim(tuple(range(len(self.order))), self.order)


def _with_rank(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    pairs = zip(_with_rank(shape, len(whole)), whole, strict=False)
    return len(shape) <= len(whole) and all(size == 1 or size == full for size, full in pairs)


def check_broadcast(name: str, shape: Sequence[int], scores: Sequence[int]) -> None:
    if not broadcasts_to(shape, scores):
        raise ValueError(
            f"cute_attn: {name} has shape {tuple(shape)}, "
            f"which does not broadcast to the scores' {tuple(scores)}"
        )


def _refusal(reason: str, *shapes: Sequence[int]) -> ValueError:
    q, k, v = map(tuple, shapes)
    return ValueError(f"cute_attn: {reason}; shapes: query {q}, key {k}, value {v}")


def _head_counts(shapes: Sequence[Sequence[int]], enable_gqa: bool) -> tuple[int, int]:
    """Of the queries, and of keys and values once they have the same."""
    heads, of_key, of_value = (shape[-3] if len(shape) > 2 else 1 for shape in shapes)
    if enable_gqa:
        if any(count == 0 or heads % count for count in (of_key, of_value)):
            raise _refusal("the head counts of key and value must divide query's", *shapes)
    else:
        if heads == 1:
            heads = of_value if of_key == 1 else of_key
        if any(count != 1 and count != heads for count in (of_key, of_value)):
            raise _refusal("the head counts must be equal or 1, unless enable_gqa=True", *shapes)
    return heads, of_key if of_key == of_value else math.lcm(of_key, of_value)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[1] == heads:
        return tensor
    if tensor.shape[1] == 1:
        return tensor.expand(-1, heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


def unexpanded(mask: Tensor, inner: int = 0) -> Tensor:
    """Undoes `expand` on all but the `inner` last dims, before something copies the mask."""
    # A stored program would not check that later masks have these strides.
    if mask.requires_grad or _torch.is_exporting() or _torch.is_jit_tracing():
        return mask
    strides = mask.stride()[: max(mask.dim() - inner, 0)]
    return mask[tuple(slice(1 if stride == 0 else None) for stride in strides)]


def are_folded(q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool) -> bool:
    if not len(q) == len(k) == len(v) == 4:
        return False
    batch, heads, _, dim = q
    key_batch, kv_heads, keys, key_dim = k
    value_batch, value_heads, values, dim_v = v
    return (
        batch == key_batch == value_batch
        and kv_heads == value_heads
        and (heads == kv_heads or (enable_gqa and kv_heads > 0 and heads % kv_heads == 0))
        and keys == values
        and dim == key_dim
        and dim > 0
        and dim_v > 0
    )


def check_packed(q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool) -> None:
    folded = [(1, shape[1], shape[0], shape[2]) for shape in (q, k, v) if len(shape) == 3]
    if len(folded) != 3 or not are_folded(folded[0], folded[1], folded[2], enable_gqa):
        heads = "K/V heads that divide query's" if enable_gqa else "as many heads as query"
        reason = "packed tensors are (tokens, heads, dim); key needs query's head dim and"
        raise _refusal(f"{reason} {heads}, and value key's tokens and heads", q, k, v)


def check_cached(q: Sequence[int], k: Sequence[int], v: Sequence[int], is_paged: bool) -> None:
    if not are_folded((*k[:1], *q[1:]) if is_paged else q, k, v, enable_gqa=True):
        layout = "pages, K/V heads, page size" if is_paged else "batch, K/V heads, capacity"
        reason = f"query is (batch, heads, queries, dim), and the caches are ({layout}, dim)"
        raise _refusal(f"{reason} with K/V heads that divide query's", q, k, v)


def check_paged(q: Sequence[int], k: Sequence[int], v: Sequence[int]) -> None:
    if (len(q), len(k), len(v)) != (3, 4, 4) or not are_folded(
        (k[0], q[1], q[0], q[2]), (k[0], k[2], k[1], k[3]), (v[0], v[2], v[1], v[3]), True
    ):
        reason = "query is (tokens, heads, dim), and the caches are (pages, page size, K/V heads,"
        raise _refusal(f"{reason} dim) with K/V heads that divide query's", q, k, v)


def check_written(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    """For a tensor that the call writes to."""
    check_shape(name, tensor, shape)
    if any(step == 0 and size > 1 for step, size in zip(tensor.stride(), shape, strict=True)):
        raise ValueError(f"cute_attn: {name} is expanded, and cannot be written to")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(
            f"cute_attn: {name} has shape {tuple(tensor.shape)}; it takes {tuple(shape)}"
        )


def _broadcast(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool
) -> tuple[tuple[int, ...], int]:
    """The shape of the scores, and the number of K/V heads."""
    shapes = q, k, v
    if len(q) < 2 or len(k) < 2 or len(v) < 2:
        raise _refusal("each tensor needs at least 2 dims", *shapes)
    if q[-1] != k[-1] or q[-1] == 0 or v[-1] == 0:
        raise _refusal("query and key need the same head dim, and all three at least 1", *shapes)
    if k[-2] != v[-2]:
        raise _refusal("key and value need the same length", *shapes)
    heads, kv_heads = _head_counts(shapes, enable_gqa)
    try:
        batch = tuple(torch.broadcast_shapes(q[:-3], k[:-3], v[:-3]))
    except RuntimeError:
        raise _refusal("the batch dims do not broadcast", *shapes) from None
    has_heads = max(len(q), len(k), len(v)) > 2
    return (*batch, heads, q[-2], k[-2])[0 if has_heads else 1 :], kv_heads


def of_scores(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool
) -> tuple[int, ...]:
    return (*q[:3], k[2]) if are_folded(q, k, v, enable_gqa) else _broadcast(q, k, v, enable_gqa)[0]


def of_descales(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool
) -> tuple[int, ...]:
    """The batch dims and the K/V heads."""
    if are_folded(q, k, v, enable_gqa):
        return tuple(k[:2])
    scores, kv_heads = _broadcast(q, k, v, enable_gqa)
    return (*scores[:-3], kv_heads) if len(scores) > 2 else ()


def fold_blocks(blocks: Tensor, folding: Folding | None) -> Tensor:
    """The ops take one entry of a sparse mask's blocks for the whole batch, or one for each."""
    if folding is None:
        return blocks.reshape(_with_rank(blocks.shape, 4)).contiguous()
    return folding.fold(blocks, broadcast=math.prod(blocks.shape[:-3]) != 1).contiguous()


def fold(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Folding | None]:
    """The four as the ops take them, and how to unfold the results, if they need it."""
    shapes = query.shape, key.shape, value.shape
    if are_folded(*shapes, enable_gqa):
        if mask is not None:
            check_broadcast("attn_mask", mask.shape, (*shapes[0][:3], shapes[1][2]))
            mask = mask if mask.dim() == 4 else mask.view(_with_rank(mask.shape, 4))
        return query, key, value, mask, None

    scores, kv_heads = _broadcast(*shapes, enable_gqa)
    has_heads = len(scores) > 2
    batch, heads = scores[:-3], scores[-3] if has_heads else 1
    order = list(range(len(batch)))
    if mask is not None:
        check_broadcast("attn_mask", mask.shape, scores)
        mask = unexpanded(mask, inner=3)
        # With the mask's own dims outermost, consecutive batch entries share one of its entries.
        own = _with_rank(mask.shape, len(batch) + 3)
        order = [i for i in order if own[i] != 1] + [i for i in order if own[i] == 1]
    folding = Folding(batch, tuple(order), has_heads)
    return (
        _with_heads(folding.fold(query), heads),
        _with_heads(folding.fold(key), kv_heads),
        _with_heads(folding.fold(value), kv_heads),
        None if mask is None else folding.fold(mask, broadcast=False),
        folding,
    )
