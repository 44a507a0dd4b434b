"""Draws calls at random from what models use, to find slow ones that no list has."""

import math
import random
from dataclasses import replace
from typing import TypeVar

from cute_attn.cli.console import show, table
from cute_attn.cli.contestants import OURS
from cute_attn.cli.report import Results
from cute_attn.cli.workloads import Workload

_Choice = TypeVar("_Choice")

# Each maps a choice to how often models make it.
_KINDS = {"causal": 8, "full": 6, "cross": 3, "decode": 5}
_BATCHES = {1: 6, 2: 4, 3: 1, 4: 2, 8: 2, 16: 2, 32: 2, 64: 1, 256: 1}
_KV_HEADS = {1: 2, 2: 2, 4: 2, 5: 1, 8: 4, 12: 2, 16: 2, 24: 1, 32: 2}
_GROUPS = {1: 12, 2: 2, 3: 1, 4: 4, 5: 1, 6: 1, 7: 2, 8: 3, 12: 1, 16: 2, 32: 1, 71: 1, 128: 1}
_DIMS = {32: 2, 40: 1, 64: 10, 72: 1, 80: 2, 96: 2, 112: 1, 128: 12, 160: 1, 192: 1, 256: 2, 512: 1}
_DTYPES = {"bf16": 7, "fp16": 2, "fp32": 1}
_PADDING_MASKS = {"": 12, "padding": 2, "padding:min": 1, "padding:-10000": 1}
_SQUARE_MASKS = {"": 12, "causal_padding": 1, "causal_padding:min": 1, "documents": 1, "window": 1}
_MOST_HEADS, _MOST_FLOP, _MOST_ELEMENTS = 128, 5e11, 1 << 27
_GOOD_RATIO = 0.97


def _draw(generator: random.Random) -> Workload:
    def pick(weights: dict[_Choice, int]) -> _Choice:
        return generator.choices(list(weights), list(weights.values()))[0]

    def length(least: int, most: int) -> int:
        """Each octave is as likely as another, and half of the lengths are powers of two."""
        exponent = generator.uniform(math.log2(least), math.log2(most))
        return round(2 ** (round(exponent) if generator.random() < 0.5 else exponent))

    kind, kv_heads, dim = pick(_KINDS), pick(_KV_HEADS), pick(_DIMS)
    queries = keys = length(32, 16384)
    mask = pick(_SQUARE_MASKS if kind == "causal" else _PADDING_MASKS)
    if kind == "cross":
        keys = length(16, 8192)
    elif kind == "decode":
        queries, keys = pick({1: 6, 2: 1, 4: 1, 5: 1}), length(128, 65536)
    elif kind == "full" and queries <= 2048 and generator.random() < 0.15:
        mask = "bias"
    trains = kind != "decode"
    return Workload(
        "", kind, pick(_BATCHES), kv_heads * pick(_GROUPS), kv_heads, queries, keys, dim,
        128 if dim == 192 else dim, pick(_DTYPES), causal=kind == "causal" and not mask, mask=mask,
        dropout=0.1 * (trains and generator.random() < 0.1),
        deterministic=trains and generator.random() < 0.08, backward=trains,
        rows_first=trains and generator.random() < 0.7,
    )  # fmt: skip


def _is_moderate(call: Workload) -> bool:
    scores = call.batch * call.heads * call.seq_q * call.seq_k
    # torch repeats K and V for each query head where its fused kernels take no groups.
    elements = call.batch * call.heads * max(call.seq_q, call.seq_k) * call.dim
    if call.group == "decode" and call.dtype != "fp32" and call.dim <= 256:
        elements //= min(call.heads // call.kv_heads, 8)
    return (
        call.heads <= _MOST_HEADS
        and 4 * scores * call.dim <= _MOST_FLOP
        and elements <= _MOST_ELEMENTS
    )


def drawn(count: int, seed: int) -> list[Workload]:
    generator = random.Random(seed)
    calls = filter(_is_moderate, iter(lambda: _draw(generator), None))
    return [replace(next(calls), name=f"#{index}") for index in range(count)]


def print_worst_first(results: Results, card: str) -> None:
    for direction in ("forward", "backward"):
        rows = []
        for call, outcomes in results.items():
            ours, theirs = (outcomes[x].microseconds.get(direction) for x in (OURS, "default"))
            if ours and theirs:
                rows.append((theirs / ours, ours, str(call)))
        if not rows:
            continue
        figures = table("call", "us", "ratio", title=f"{direction} on {card}: torch's time / ours")
        for ratio, time, name in sorted(rows):
            figures.add_row(name, f"{time:.1f}", f"{ratio:.2f}x")
        show(figures)
        good = sum(ratio >= _GOOD_RATIO for ratio, *_ in rows)
        worst = min(rows)[0]
        show(f"{direction}: {good} of {len(rows)} reach {_GOOD_RATIO}x; the worst is {worst:.2f}x")
    for call, outcomes in results.items():
        for name, outcome in outcomes.items():
            if outcome.wrong or outcome.refusal:
                show(f"{name} on {call}: {outcome.refusal or 'WRONG'}")
