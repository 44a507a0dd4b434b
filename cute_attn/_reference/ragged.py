"""The ops on packed sequences: `dense`, sequence by sequence."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from cute_attn._call import Call, Packing, working_dtype
from cute_attn._reference import dense, tangents

_LEAD = len(Packing._fields)


def spans(offsets: Tensor, longest: int, tokens: int) -> list[slice]:
    starts = accumulate(offsets.clamp(0, tokens).tolist(), max)
    return [slice(start, min(end, start + max(longest, 1))) for start, end in pairwise(starts)]


def of_sequence(call: Call, index: int, query: Tensor, key: Tensor, value: Tensor) -> Call:
    slopes = None if call.slopes is None else call.slopes[index, None]
    seed = None if call.seed is None else call.seed ^ index
    return call._replace(query=query, key=key, value=value, slopes=slopes, seed=seed)


def _sequences(packing: Packing, call: Call) -> Iterator[tuple[slice, slice, Call]]:
    queries = spans(packing.query_offsets, packing.longest_query, call.query.shape[2])
    keys = spans(packing.key_offsets, packing.longest_key, call.key.shape[2])
    for index, (q, k) in enumerate(zip(queries, keys, strict=True)):
        tensors = call.query[:, :, q], call.key[:, :, k], call.value[:, :, k]
        yield q, k, of_sequence(call, index, *tensors)


def results_of_no_key(call: Call) -> tuple[Tensor, Tensor]:
    rows = call.query.shape[:3]
    lse = torch.tensor([0, -math.inf], dtype=working_dtype(call.query)).repeat(*rows, 1)
    return call.query.new_zeros((*rows, call.value.shape[3])), lse


def packed_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments[_LEAD:])
    out, lse = results_of_no_key(call)
    for q, _, sequence in _sequences(Packing(*arguments[:_LEAD]), call):
        out[:, :, q], lse[:, :, q] = dense.forward(*sequence)
    return out, lse


def _on_each_sequence(
    reference: Callable[..., Any], takes: str, returns: str, arguments: Sequence[Any]
) -> tuple[Tensor, ...]:
    """`takes` has a letter for each argument between the Packing and the Call, and `returns` one
    for each result: "q" or "k" for a row for each query or key, and "-" for neither.
    """
    start = _LEAD + len(takes)
    own, call = arguments[_LEAD:start], Call(*arguments[start:])

    def run(rows: dict[str, slice], sequence: Call) -> Any:
        pairs = zip(own, takes, strict=True)
        parts = (x if x is None or side == "-" else x[:, :, rows[side]] for x, side in pairs)
        return zip(reference(*parts, *sequence), returns, strict=True)

    # A sequence with no rows shows the results' shapes. Tokens that are in none get zeros.
    tokens = {"q": call.query.shape[2], "k": call.key.shape[2]}
    nothing = call._replace(
        slopes=None, **{x: getattr(call, x)[:, :, :0] for x in Call._fields[:3]}
    )
    results = tuple(
        x.new_zeros(*x.shape[:2], tokens[side], *x.shape[3:]) if x.dim() else x
        for x, side in run({"q": slice(0), "k": slice(0)}, nothing)
    )
    for q, k, sequence in _sequences(Packing(*arguments[:_LEAD]), call):
        rows = {"q": q, "k": k}
        for whole, (part, side) in zip(results, run(rows, sequence), strict=True):
            if part.dim():
                whole[:, :, rows[side]] = part
    return results


def packed_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _on_each_sequence(dense.backward, "qqqq-", "qkk-q", arguments)


def packed_tangent(*arguments: Any) -> tuple[Tensor, ...]:
    return _on_each_sequence(tangents.tangent, "qkk-qqq", "qq", arguments)


def packed_backward_tangent(*arguments: Any) -> tuple[Tensor, ...]:
    return _on_each_sequence(tangents.backward_tangent, "qkk-qqqqq-", "qkk-qqq", arguments)
