"""The ops on packed sequences and caches: `dense`, sequence by sequence."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from cute_attn._call import Call, Packing, working_dtype
from cute_attn._reference import dense


def _spans(offsets: Tensor, longest: int, tokens: int) -> list[slice]:
    starts = accumulate(offsets.clamp(0, tokens).tolist(), max)
    return [slice(start, min(end, start + max(longest, 1))) for start, end in pairwise(starts)]


def _sequence(call: Call, index: int, query: Tensor, key: Tensor, value: Tensor) -> Call:
    slopes = None if call.slopes is None else call.slopes[index, None]
    seed = None if call.seed is None else call.seed ^ index
    return call._replace(query=query, key=key, value=value, slopes=slopes, seed=seed)


def _sequences(packing: Packing, call: Call) -> Iterator[tuple[slice, slice, Call]]:
    queries = _spans(packing.query_offsets, packing.longest_query, call.query.shape[2])
    keys = _spans(packing.key_offsets, packing.longest_key, call.key.shape[2])
    for index, (q, k) in enumerate(zip(queries, keys, strict=True)):
        tensors = call.query[:, :, q], call.key[:, :, k], call.value[:, :, k]
        yield q, k, _sequence(call, index, *tensors)


def _results_of_no_key(call: Call) -> tuple[Tensor, Tensor]:
    rows = call.query.shape[:3]
    lse = torch.tensor([0, -math.inf], dtype=working_dtype(call.query)).repeat(*rows, 1)
    return call.query.new_zeros((*rows, call.value.shape[3])), lse


def packed_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments[4:])
    out, lse = _results_of_no_key(call)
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


def cached(
    counts: Tensor, pages: Tensor | None, key: Tensor | None, value: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    pages = torch.arange(len(counts))[:, None] if pages is None else pages
    page_count, _, page_size, _ = call.key.shape
    capacity, appended = pages.shape[1] * page_size, 0 if key is None else key.shape[2]
    starts = counts.clamp(0, capacity).tolist()

    def places(index: int, begin: int, end: int) -> tuple[Tensor, Tensor, Tensor]:
        """Which of these rows are on a page that exists, and where."""
        rows = torch.arange(begin, min(end, capacity))
        page = pages[index, rows // max(page_size, 1)]
        (kept,) = ((page >= 0) & (page < page_count)).nonzero(as_tuple=True)
        return kept, page[kept], rows[kept] % max(page_size, 1)

    for index, start in enumerate(starts):
        kept, page, row = places(index, start, start + appended)
        for cache, fresh in ((call.key, key), (call.value, value)):
            if fresh is not None:
                cache[page, :, row] = fresh[index].transpose(0, 1)[kept]

    out, lse = _results_of_no_key(call)
    for index, start in enumerate(starts):
        kept, page, row = places(index, 0, start + appended)
        tensors = [call.query[index, None]]
        for cache in (call.key, call.value):
            rows = cache.new_zeros(min(start + appended, capacity), cache.shape[1], cache.shape[3])
            tensors.append(rows.index_copy(0, kept, cache[page, :, row]).transpose(0, 1)[None])
        out[index, None], lse[index, None] = dense.forward(*_sequence(call, index, *tensors))
    return out, lse
