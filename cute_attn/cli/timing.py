"""Times calls against each other, one at a time or under sustained load."""

import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from cute_attn._torch import spin_on_gpu

_ROUNDS, _CALLS_PER_ROUND = 3, 5
_FLUSH_BYTES = 128 << 20
_SPIN_CYCLES = 1_700_000
_SUSTAINED_MICROSECONDS = 1e6

Call = Callable[[], object]
Race = Callable[[dict[str, Call], str], dict[str, float]]  # From calls and a device to their times.


def _gpu_times(call: Call, flush: Tensor) -> list[float]:
    spans = []
    for _ in range(_CALLS_PER_ROUND):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()  # Empties L2 without leaving dirty lines in it.
        spin_on_gpu(_SPIN_CYCLES)  # Lets the host get ahead of the device.
        start.record()
        call()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in spans]


def _back_to_back(call: Call, count: int, device: str) -> float:
    """The mean microseconds by the host's clock, until the device is done too."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - start) * 1e6 / count


def race(calls: dict[str, Call], device: str) -> dict[str, float]:
    """Median microseconds. Contestants take turns, so that a drifting clock slows them alike."""
    flush = torch.zeros(_FLUSH_BYTES // 4, device=device) if device == "cuda" else None
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            times[name] += (
                [_back_to_back(call, 1, device)] if flush is None else _gpu_times(call, flush)
            )
    return {name: statistics.median(samples) for name, samples in times.items()}


def sustained_race(calls: dict[str, Call], device: str) -> dict[str, float]:
    """Mean microseconds over a second of calls, which holds a card at its power limit.

    Contestants go in both orders, because each inherits the heat of the one before.
    """
    counts = {
        name: math.ceil(_SUSTAINED_MICROSECONDS / _back_to_back(call, _CALLS_PER_ROUND, device))
        for name, call in calls.items()
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in [*calls, *reversed(calls)]:
        times[name].append(_back_to_back(calls[name], counts[name], device))
    return {name: statistics.mean(samples) for name, samples in times.items()}
