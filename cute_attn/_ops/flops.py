"""Tells `FlopCounterMode`, and the compiler's memory budget, what the attention ops cost.

They count as torch's own attention does: the products over all scores, masked or not, of which the
backward computes five and the forward two. Their tangents count as twelve and five.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import cute_attn.library  # noqa: F401  (defines the ops)
from cute_attn._call import (
    BACKWARD_LEAD,
    BACKWARD_TANGENT_LEAD,
    TANGENT_LEAD,
    Cache,
    Call,
    Descales,
    Packing,
    Sparsity,
    split_cached,
    split_paged,
)
from cute_attn._torch import is_fake

_OPS = torch.ops.cute_attn
_Count = Callable[[Tensor, Tensor, int], int]


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def _forward(query: Tensor, value: Tensor, scores: int) -> int:
    """`scores` counts those of one head, over the whole batch."""
    return 2 * query.shape[1] * scores * (query.shape[3] + value.shape[3])


def _backward(query: Tensor, value: Tensor, scores: int) -> int:
    return 2 * query.shape[1] * scores * (3 * query.shape[3] + 2 * value.shape[3])


def _backward_tangent(query: Tensor, value: Tensor, scores: int) -> int:
    return 2 * query.shape[1] * scores * (7 * query.shape[3] + 5 * value.shape[3])


def _packed_scores(packing: Packing) -> int:
    if not _has_values(packing.query_offsets):
        return (len(packing.query_offsets) - 1) * packing.longest_query * packing.longest_key
    return int((packing.query_offsets.diff().long() * packing.key_offsets.diff()).sum())


def _register_dense(ops: Any, count: _Count, start: int) -> None:
    """For ops whose arguments from `start` on are a query, a key and a value."""

    @register_flop_formula(ops, get_raw=True)
    def _(*arguments: Any, **unused: Any) -> int:
        query, key, value = arguments[start : start + 3]
        return count(query, value, query.shape[0] * query.shape[2] * key.shape[2])


def _register_each_kind(name: str, count: _Count, start: int) -> None:
    _register_dense(getattr(_OPS, name), count, start)
    _register_dense(getattr(_OPS, f"sparse_{name}"), count, len(Sparsity._fields) + start)
    lead = len(Packing._fields)

    @register_flop_formula(getattr(_OPS, f"varlen_{name}"), get_raw=True)
    def _(*arguments: Any, **unused: Any) -> int:
        call = Call(*arguments[lead + start :])
        return count(call.query, call.value, _packed_scores(Packing(*arguments[:lead])))


_register_each_kind("forward", _forward, 0)
_register_each_kind("backward", _backward, BACKWARD_LEAD)
_register_each_kind("tangent", _backward, TANGENT_LEAD)  # Its five products have the same sizes.
_register_each_kind("backward_tangent", _backward_tangent, BACKWARD_TANGENT_LEAD)
_register_dense([_OPS.infer, _OPS.plain], _forward, 0)
_register_dense(_OPS.fp8_forward, _forward, len(Descales._fields))


def _capacity(cache: Cache, call: Call) -> int:
    return call.key.shape[2] * (1 if cache.pages is None else cache.pages.shape[1])


def _cached_scores(cache: Cache, call: Call, queries: Tensor | int, appended: Tensor | int) -> int:
    keys = (cache.counts.clamp(min=0).long() + appended).clamp(max=_capacity(cache, call))
    return int((queries * keys).sum())


@register_flop_formula(_OPS.cached, get_raw=True)
def _(*arguments: Any, **unused: Any) -> int:
    cache, call, _ = split_cached(arguments)
    queries = call.query.shape[2]
    scores = len(cache.counts) * queries * _capacity(cache, call)
    if _has_values(cache.counts):
        appended = 0 if cache.new_key is None else cache.new_key.shape[2]
        scores = _cached_scores(cache, call, queries, appended)
    return _forward(call.query, call.value, scores)


@register_flop_formula(_OPS.paged, get_raw=True)
def _(*arguments: Any, **unused: Any) -> int:
    packed, cache, call, _ = split_paged(arguments)
    scores = call.query.shape[2] * _capacity(cache, call)
    if _has_values(cache.counts):
        queries = packed.offsets.diff()
        scores = _cached_scores(cache, call, queries, 0 if cache.new_key is None else queries)
    return _forward(call.query, call.value, scores)
