"""The arguments that the attention ops share, in the order of their schema in csrc/api/call.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

OPEN = -1  # A side of the window with no limit.
FP8 = torch.float8_e4m3fn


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
    batch_invariant: bool = False  # The dispatcher drops last arguments that have their defaults.
    summary: Tensor | None = None  # Of the mask; see _ops/summary.py.
    allows_8bit: bool = False  # Over an FP8 cache, it also says that e4m3 holds the queries.


class Packing(NamedTuple):
    """Leads the arguments of the ops on packed sequences, whose Call has a batch of 1."""

    query_offsets: Tensor
    key_offsets: Tensor
    longest_query: int
    longest_key: int


class Sparsity(NamedTuple):
    """Leads the arguments of the ops on a sparse mask, whose Call may have a float mask too."""

    blocks: Tensor  # (batch, heads, row blocks, key blocks); each dim is whole or 1.
    patterns: Tensor  # _sparse/layout.py describes the two.


class Direction(NamedTuple):
    """The tangents of a Call's tensors. They lead a tangent op's own arguments."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    sinks: Tensor | None  # (batch, heads, queries)


class Descales(NamedTuple):
    """Leads the arguments of the op on FP8 tensors. Each is (batch, K/V heads)."""

    query: Tensor | None = None
    key: Tensor | None = None
    value: Tensor | None = None


class Cache(NamedTuple):
    """Leads a Call whose key and value are caches."""

    counts: Tensor
    pages: Tensor | None
    new_key: Tensor | None
    new_value: Tensor | None


class CacheOptions(NamedTuple):
    """Follows that Call. The op on packed queries takes no rotary embedding."""

    key_descale: Tensor | None = None  # (batch, K/V heads)
    value_descale: Tensor | None = None
    left_padding: Tensor | None = None  # (batch,): so many of the first rows hold no keys.
    score_descale: Tensor | None = None  # The queries' times the keys', if the queries have one.
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = False


class PackedQueries(NamedTuple):
    """Leads the Cache in the op on packed queries."""

    offsets: Tensor
    longest: int
    drafts: Tensor | None
    out: Tensor


def split_cached(arguments: Sequence[Any]) -> tuple[Cache, Call, CacheOptions]:
    start = len(Cache._fields)
    end = start + len(Call._fields)
    return Cache(*arguments[:start]), Call(*arguments[start:end]), CacheOptions(*arguments[end:])


def split_paged(arguments: Sequence[Any]) -> tuple[PackedQueries, Cache, Call, CacheOptions]:
    start = len(PackedQueries._fields)
    return PackedQueries(*arguments[:start]), *split_cached(arguments[start:])


BACKWARD_LEAD = 5  # A backward op has so many arguments of its own before its Call.
TANGENT_LEAD = len(Direction._fields) + 2  # A tangent op has a Direction, `out` and `lse`.
BACKWARD_TANGENT_LEAD = len(Direction._fields) + BACKWARD_LEAD
TENSOR_COUNT = Call._fields.index("scale")


def with_determinism(call: Call) -> Call:
    """With torch's setting, where the caller left determinism to it."""
    if call.deterministic is not None:
        return call
    return call._replace(deterministic=torch.are_deterministic_algorithms_enabled())


def working_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of sums, of the LSE, of slopes and of sinks."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
