"""The arguments that the attention ops share, in the order of their schema in csrc/api/call.h."""

from typing import NamedTuple

import torch
from torch import Tensor

OPEN = -1  # A side of the window with no limit.


class Call(NamedTuple):
    query: Tensor  # (batch, heads, queries, dim)
    key: Tensor  # (batch, K/V heads, keys, dim)
    value: Tensor  # (batch, K/V heads, keys, dim_v)
    mask: Tensor | None  # Its batch divides `batch`; its other dims are whole or 1.
    slopes: Tensor | None  # (batch, heads)
    sinks: Tensor | None  # (heads,)
    seed: Tensor | None  # Of dropout: one int64.
    scale: float
    softcap: float  # 0 for none.
    dropout_p: float
    left: int
    right: int
    bottom_right: bool
    deterministic: bool | None
    family: int  # 80, 90, or 0 for the faster.


class Packing(NamedTuple):
    """Leads the arguments of the ops on packed sequences, whose Call has a batch of 1."""

    query_offsets: Tensor
    key_offsets: Tensor
    longest_query: int
    longest_key: int


TENSOR_COUNT = Call._fields.index("scale")


def working_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of sums, of the LSE, of slopes and of sinks."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
