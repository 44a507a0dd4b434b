"""The ops on packed sequences: `dense`, sequence by sequence."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from cute_attn._call import Call, Packing, working_dtype
from cute_attn._reference import dense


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
    call = Call(*arguments[4:])
    out, lse = results_of_no_key(call)
    for q, _, sequence in _sequences(Packing(*arguments[:4]), call):
        out[:, :, q], lse[:, :, q] = dense.forward(*sequence)
    return out, lse


def packed_backward(*arguments: Any) -> tuple[Tensor, ...]:
    by_query, call = arguments[4:8], Call(*arguments[9:])
    grad_q, grad_k, grad_v = map(torch.zeros_like, call[:3])
    sink_terms = torch.zeros(call.query.shape[:3], dtype=working_dtype(call.query))
    for q, k, sequence in _sequences(Packing(*arguments[:4]), call):
        grad_out, grad_lse, out, lse = (None if x is None else x[:, :, q] for x in by_query)
        found = dense.backward(grad_out, grad_lse, out, lse, False, *sequence)  # type: ignore[arg-type]
        grad_q[:, :, q], grad_k[:, :, k], grad_v[:, :, k], _, sink_terms[:, :, q] = found
    nothing = torch.zeros(())
    return grad_q, grad_k, grad_v, nothing, nothing if call.sinks is None else sink_terms
