"""The shapes, dtypes and strides of the ops' results, for tracing."""

from typing import Any

import torch
from torch import Tensor

from cute_attn._call import (
    BACKWARD_TANGENT_LEAD,
    FP8,
    TANGENT_LEAD,
    Call,
    Direction,
    split_cached,
    split_paged,
    working_dtype,
)


def _empty_in_order_of(like: Tensor, dim: int) -> Tensor:
    """As csrc/api/tensors.cpp allocates: dims in the order of `like`'s, broadcast ones first."""
    strides = like.stride()
    order = sorted(range(3), key=lambda i: (bool(strides[i] != 0), -strides[i]))
    dtype = torch.bfloat16 if like.dtype == FP8 else like.dtype
    return torch.empty_permuted(
        (*like.shape[:3], dim), (*order, 3), dtype=dtype, device=like.device
    )


def forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    lse = query.new_empty((*query.shape[:3], 2), dtype=working_dtype(query))
    return _empty_in_order_of(query, value.shape[3]), lse


def cached(*arguments: Any) -> tuple[Tensor, Tensor]:
    return forward(*split_cached(arguments)[1])


def paged(*arguments: Any) -> Tensor:
    return forward(*split_paged(arguments)[2])[1]


def input_gradients(*inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(_empty_in_order_of(x, x.shape[3]) for x in inputs)


def backward(
    grad_out: Tensor, grad_lse: Any, out: Tensor, lse: Tensor, mask_needs_grad: bool, *rest: Any
) -> tuple[Tensor, ...]:
    call = Call(*rest)
    has_grad_mask = mask_needs_grad and call.mask is not None
    return (
        *input_gradients(call.query, call.key, call.value),
        call.mask.new_empty(call.mask.shape)  # type: ignore[union-attr]
        if has_grad_mask
        else out.new_empty((0, 0, 0, 0)),
        lse.new_empty((*lse.shape[:2], 0 if call.sinks is None else lse.shape[2])),
    )


def tangent(*arguments: Any) -> tuple[Tensor, Tensor]:
    return forward(*arguments[TANGENT_LEAD:])


def backward_tangent(*arguments: Any) -> tuple[Tensor, ...]:
    return *backward(*arguments[len(Direction._fields) :]), *forward(
        *arguments[BACKWARD_TANGENT_LEAD:]
    )


def after(lead: int, fake: Any) -> Any:
    return lambda *arguments: fake(*arguments[lead:])
