"""Checks and times contestants on one workload."""

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cute_attn import accuracy
from cute_attn.cli.console import first_line
from cute_attn.cli.contestants import Attention
from cute_attn.cli.workloads import Inputs, Workload

_ROUNDS, _CALLS_PER_ROUND = 3, 5
_FLUSH_BYTES = 128 << 20
_SPIN_CYCLES = 1_200_000
_SCORES_PER_CHUNK = 1 << 25

Call = Callable[[], object]


@dataclass
class Outcome:
    errors: list[accuracy.Error] = field(default_factory=list)
    microseconds: dict[str, float] = field(default_factory=dict)  # By direction.
    refusal: str | None = None

    @property
    def wrong(self) -> bool:
        return not all(error.ok for error in self.errors)


class Sample:
    """The last K/V head of the last batch entry, worked out in float64 and by unfused PyTorch."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._workload, self._inputs = workload, inputs
        self._group = workload.heads // workload.kv_heads
        self._exact = self._unfused(torch.float64)
        self._baseline = [x.to(inputs.query.dtype) for x in self._unfused(inputs.query.dtype)]

    def _unfused(self, dtype: torch.dtype) -> list[Tensor]:
        """A few queries at a time, so that long sequences fit in memory."""
        workload, inputs = self._workload, self._inputs
        query, grad_out = (x[-1, -self._group :] for x in (inputs.query, inputs.grad_out))
        key, value = inputs.key[-1, -1:], inputs.value[-1, -1:]
        keys = torch.arange(workload.seq_k, device=query.device)
        queries = torch.arange(workload.seq_q, device=query.device)
        chunks = [
            accuracy.results(
                accuracy.unfused,
                [query[:, rows], key, value],
                grad_out[:, rows] if workload.backward else None,
                dtype,
                attn_mask=keys <= rows[:, None] if workload.causal else None,
            )
            for rows in queries.split(max(_SCORES_PER_CHUNK // (self._group * workload.seq_k), 1))
        ]
        by_result = list(zip(*chunks, strict=True))
        per_query = [torch.cat(parts, dim=1) for parts in by_result[:2]]
        return per_query + [
            torch.stack(parts).sum(0, dtype=torch.float64) for parts in by_result[2:]
        ]

    def judge(self, results: list[Tensor]) -> list[accuracy.Error]:
        """The errors on the sample. A value that is not finite counts wherever it is."""
        parts = [
            result[-1, -len(exact) :] + (0 if result.isfinite().all() else torch.nan)
            for result, exact in zip(results, self._exact, strict=True)
        ]
        return accuracy.errors(parts, self._exact, self._baseline)


def calls_of(attention: Attention, inputs: Inputs) -> dict[str, Call]:
    """The forward, and the backward on a kept graph if the inputs need gradients."""

    def forward() -> Tensor:
        return attention(*inputs.leaves, **inputs.options)

    if not inputs.query.requires_grad:
        return {"forward": forward}
    out = forward()
    return {
        "forward": forward,
        "backward": lambda: torch.autograd.grad(
            out, inputs.leaves, inputs.grad_out, retain_graph=True
        ),
    }


def _gpu_times(call: Call, flush: Tensor) -> list[float]:
    spans = []
    for _ in range(_CALLS_PER_ROUND):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()  # Empties L2 without leaving dirty lines in it.
        torch.cuda._sleep(_SPIN_CYCLES)  # Lets the host get ahead of the device.
        start.record()
        call()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in spans]


def _cpu_time(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def race(calls: dict[str, Call], device: str) -> dict[str, float]:
    """Median microseconds. Contestants take turns, so that a drifting clock slows them alike."""
    flush = torch.zeros(_FLUSH_BYTES // 4, device=device) if device == "cuda" else None
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            times[name] += [_cpu_time(call)] if flush is None else _gpu_times(call, flush)
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure(
    workload: Workload, contestants: dict[str, Attention], device: str
) -> dict[str, Outcome]:
    """Checks each contestant, then times those that ran and were right."""
    try:
        inputs = workload.inputs(device)
    except NotImplementedError as error:
        return {name: Outcome(refusal=first_line(error)) for name in contestants}
    sample = Sample(workload, inputs)
    grad_out = inputs.grad_out if workload.backward else None
    outcomes = {name: Outcome() for name in contestants}
    calls = {}
    for name, attention in contestants.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch lists each back end that it passed over.
                found = accuracy.results(attention, inputs.leaves, grad_out, **inputs.options)
            outcomes[name].errors = sample.judge(found)
            del found
            if not outcomes[name].wrong:
                calls[name] = calls_of(attention, inputs)
        except RuntimeError as error:
            outcomes[name].refusal = first_line(error)

    for direction in ("forward", "backward") if workload.backward else ("forward",):
        times = race({name: own[direction] for name, own in calls.items()}, device)
        for name, microseconds in times.items():
            outcomes[name].microseconds[direction] = microseconds
    return outcomes
