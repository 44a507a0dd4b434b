"""Tells `FlopCounterMode`, and the compiler's memory budget, what the attention ops cost.

They count as torch's own attention does: the products over all scores, masked or not, of which the
backward computes five and the forward two.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import cute_attn.library  # noqa: F401  (defines the ops)
from cute_attn._call import Call, Packing
from cute_attn._torch import is_fake

_OPS = torch.ops.cute_attn


def _call_in(arguments: tuple[Any, ...]) -> Call:
    return Call(*arguments[-len(Call._fields) :])


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def _forward(query: Tensor, value: Tensor, scores: int) -> int:
    """`scores` counts those of one head, over the whole batch."""
    return 2 * query.shape[1] * scores * (query.shape[3] + value.shape[3])


def _backward(query: Tensor, value: Tensor, scores: int) -> int:
    return 2 * query.shape[1] * scores * (3 * query.shape[3] + 2 * value.shape[3])


def _dense_scores(query: Tensor, key: Tensor) -> int:
    return query.shape[0] * query.shape[2] * key.shape[2]


def _packed_scores(packing: Packing) -> int:
    if not _has_values(packing.query_offsets):
        return (len(packing.query_offsets) - 1) * packing.longest_query * packing.longest_key
    return int((packing.query_offsets.diff().long() * packing.key_offsets.diff()).sum())


@register_flop_formula([_OPS.forward, _OPS.infer, _OPS.plain], get_raw=True)
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **unused: Any) -> int:
    return _forward(query, value, _dense_scores(query, key))


@register_flop_formula(_OPS.backward, get_raw=True)
def _(*arguments: Any, **unused: Any) -> int:
    call = _call_in(arguments)
    return _backward(call.query, call.value, _dense_scores(call.query, call.key))


@register_flop_formula(_OPS.varlen_forward, get_raw=True)
def _(*arguments: Any, **unused: Any) -> int:
    call = _call_in(arguments)
    return _forward(call.query, call.value, _packed_scores(Packing(*arguments[:4])))


@register_flop_formula(_OPS.varlen_backward, get_raw=True)
def _(*arguments: Any, **unused: Any) -> int:
    call = _call_in(arguments)
    return _backward(call.query, call.value, _packed_scores(Packing(*arguments[:4])))


@register_flop_formula(_OPS.cached, get_raw=True)
def _(counts: Tensor, pages: Tensor | None, key: Tensor | None, *rest: Any, **unused: Any) -> int:
    call = _call_in(rest)
    capacity = call.key.shape[2] * (1 if pages is None else pages.shape[1])
    keys = len(counts) * capacity
    if _has_values(counts):
        appended = 0 if key is None else key.shape[2]
        keys = int((counts.clamp(min=0).long() + appended).clamp(max=capacity).sum())
    return _forward(call.query, call.value, call.query.shape[2] * keys)
