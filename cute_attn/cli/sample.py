"""Checks a contestant on a part of a workload that is small enough for float64."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_attn import accuracy
from cute_attn.cli.layouts import Attention
from cute_attn.cli.workloads import Inputs, Workload

_SCORES_PER_CHUNK = 1 << 25
# The rule compares two maxima, which chance decides on one short head.
_LEAST_ELEMENTS = 1 << 18


def _results(
    attention: Attention,
    tensors: Sequence[Tensor],
    grad_out: Tensor | None,
    direction: Sequence[Tensor],
    dtype: torch.dtype | None = None,
    **options: Any,
) -> dict[str, Tensor]:
    found = accuracy.results(attention, tensors, grad_out, dtype, **options)
    if direction and grad_out is not None:
        found |= accuracy.derivatives(attention, tensors, grad_out, direction, dtype, **options)
    return found


class Sample:
    """The last K/V head of the last batch entry, or as many of the last as make a fair sample.

    Every entry is in it if a bias sums over them. Dropout is left out: each contestant drops other
    weights.
    """

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._workload, self._inputs = workload, inputs
        rows = workload.heads // workload.kv_heads * inputs.query.shape[2] + inputs.key.shape[2]
        wanted = math.ceil(_LEAST_ELEMENTS / (rows * workload.dim))
        self._kv_heads = min(wanted, workload.kv_heads)
        entries = wanted // self._kv_heads
        self._entries = slice(None if workload.has_bias else -entries, None)
        self._exact = self._unfused(torch.float64)
        baseline = {} if workload.allows_8bit else self._unfused(inputs.query.dtype)
        self._baseline = {name: x.to(inputs.query.dtype) for name, x in baseline.items()}

    def _unfused(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """A few queries at a time, so that long sequences fit in memory."""
        workload, inputs = self._workload, self._inputs
        heads = (
            self._entries,
            slice(-self._kv_heads * (workload.heads // workload.kv_heads), None),
        )

        def sampled(query: Tensor, *by_key: Tensor) -> list[Tensor]:
            return [query[heads], *(x[self._entries, -self._kv_heads :] for x in by_key)]

        (query, key, value), grad_out = sampled(*inputs.leaves), inputs.grad_out[heads]
        direction = sampled(*inputs.direction) if inputs.direction else []
        queries, keys = (torch.arange(x.shape[2], device=x.device) for x in (query, key))

        lengths = torch.tensor(workload.packed_lengths, dtype=torch.int64, device=query.device)
        sequence = torch.repeat_interleave(lengths)

        def chunk(rows: Tensor) -> dict[str, Tensor]:
            mask = keys <= rows[:, None] if workload.causal else None
            if workload.packed_lengths:
                mask = (sequence == sequence[rows, None]) & (True if mask is None else mask)
            options = {"attn_mask": mask} | {
                name: inputs.options[name][heads].expand(-1, -1, len(queries), -1)[:, :, rows]
                for name in ("attn_mask", "bias")
                if name in inputs.options
            }
            options["softcap"] = inputs.options.get("softcap")
            if "alibi_slopes" in inputs.options:  # The rows of a chunk have lost their places.
                slopes = inputs.options["alibi_slopes"][heads[1], None, None].double()
                options["bias"] = (slopes * -(rows[:, None] - keys).abs()).to(dtype)
            seed = grad_out[:, :, rows] if workload.backward else None
            tensors = [query[:, :, rows], key, value]
            along = [direction[0][:, :, rows], *direction[1:]] if direction else []
            return _results(
                accuracy.unfused, tensors, seed, along, dtype, enable_gqa=True, **options
            )

        per_query = query.shape[0] * query.shape[1] * len(keys)
        sums: dict[str, Tensor] = {}
        by_query: dict[str, list[Tensor]] = {}
        for rows in queries.split(max(_SCORES_PER_CHUNK // per_query, 1)):
            for name, part in chunk(rows).items():
                if name in ("dK", "dV", "ddK", "ddV"):  # Each chunk's are as large as the whole.
                    sums[name] = part.double() + sums.get(name, 0)
                else:
                    by_query.setdefault(name, []).append(part)
        return {name: torch.cat(parts, dim=2) for name, parts in by_query.items()} | sums

    def judge(self, attention: Attention, inputs: Inputs) -> list[accuracy.Error]:
        """The errors on the sample. A value that is not finite counts wherever it is."""
        options = {name: x for name, x in inputs.options.items() if name != "dropout_p"}
        grad_out = inputs.grad_out if inputs.query.requires_grad else None
        found = {
            name: result[self._entries, -self._exact[name].shape[1] :]
            + (0 if result.isfinite().all() else torch.nan)
            for name, result in _results(
                attention, inputs.leaves, grad_out, inputs.direction, **options
            ).items()
        }
        if self._workload.allows_8bit:
            return [accuracy.error_of_8_bits(found["out"], self._exact["out"])]
        exact = {
            name: x for name, x in self._exact.items() if grad_out is not None or name == "out"
        }
        return accuracy.errors(found, exact, self._baseline)
