"""A benchmark's results as tables, records and a plot."""

import math
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cute_attn.cli.console import show, table
from cute_attn.cli.contestants import OURS
from cute_attn.cli.measure import Outcome
from cute_attn.cli.workloads import PRODUCTS, Workload

Results = dict[Workload, dict[str, Outcome]]

_DIRECTIONS = ("forward", "backward")


def _tflops(workload: Workload, outcome: Outcome, direction: str) -> float | None:
    time = outcome.microseconds.get(direction)
    return workload.flop(direction) / time / 1e6 if time else None


def _ratio(outcomes: dict[str, Outcome], peer: str, direction: str) -> float | None:
    ours, theirs = (outcomes[name].microseconds.get(direction) for name in (OURS, peer))
    return theirs / ours if ours and theirs else None


def _rows(results: Results, direction: str) -> Results:
    return {w: row for w, row in results.items() if direction in w.passes}


def _contestants(results: Results) -> list[str]:
    """Ours, and the peers that ran at all."""
    rows = list(results.values())
    return [name for name in rows[0] if name == OURS or not all(row[name].refusal for row in rows)]


def _cell(workload: Workload, outcomes: dict[str, Outcome], name: str, direction: str) -> str:
    rate = _tflops(workload, outcomes[name], direction)
    if rate is None:
        return "WRONG" if outcomes[name].wrong else "-"
    ratio = None if name == OURS else _ratio(outcomes, name, direction)
    return f"{rate:.{0 if rate >= 10 else 2}f}" + (f" {ratio:5.2f}x" if ratio else "")


def _time(outcome: Outcome, direction: str) -> str:
    if not (time := outcome.microseconds.get(direction)):
        return "-"
    forwards = time / outcome.microseconds["forward"]
    return f"{time:.1f}" + ("" if direction in _DIRECTIONS else f" = {forwards:.1f} forwards")


def _summary(rows: list[dict[str, Outcome]], peer: str, direction: str) -> str:
    ratios = [ratio for row in rows if (ratio := _ratio(row, peer, direction))]
    return f"({min(ratios):.2f}) {statistics.geometric_mean(ratios):5.2f}x" if ratios else "-"


def print_tables(results: Results, card: str) -> None:
    names = _contestants(results)
    for direction in PRODUCTS:
        rows = _rows(results, direction)
        title = f"{direction} on {card}: TFLOP/s, and peer's time / ours"
        figures = table("workload", "us", *names, title=title)
        for group in dict.fromkeys(workload.group for workload in rows):
            members = {w: row for w, row in rows.items() if w.group == group}
            for workload, outcomes in members.items():
                cells = (_cell(workload, outcomes, name, direction) for name in names)
                figures.add_row(workload.name, _time(outcomes[OURS], direction), *cells)
            if len(members) > 1:
                means = (_summary(list(members.values()), peer, direction) for peer in names[1:])
                figures.add_row(f"{group}: (min) mean", "", "", *means, style="bold")
        if rows:
            show(figures)
    for workload, outcomes in results.items():
        if outcomes[OURS].refusal:
            show(f"{workload.name} did not run: {outcomes[OURS].refusal}")


def records(results: Results) -> list[dict[str, Any]]:
    def record(workload: Workload, outcomes: dict[str, Outcome], name: str) -> dict[str, Any]:
        outcome = outcomes[name]
        times = {
            direction: {
                "us": time,
                "tflops": _tflops(workload, outcome, direction),
                "ratio": _ratio(outcomes, name, direction),
            }
            for direction, time in outcome.microseconds.items()
        }
        errors = {e.name: e.measured if math.isfinite(e.measured) else None for e in outcome.errors}
        return {"refusal": outcome.refusal, "wrong": outcome.wrong, "errors": errors} | times

    return [
        asdict(workload) | {"contestants": {name: record(workload, row, name) for name in row}}
        for workload, row in results.items()
    ]


def plot(results: Results, card: str, path: Path) -> None:
    from matplotlib.figure import Figure

    names = _contestants(results)
    figure = Figure(figsize=(max(7, 0.55 * len(results) + 2), 8), layout="constrained")
    width = 0.8 / len(names)
    for axes, direction in zip(figure.subplots(2, sharex=True), _DIRECTIONS, strict=True):
        for index, name in enumerate(names):
            rates = [_tflops(w, row[name], direction) or 0 for w, row in results.items()]
            places = [place - 0.4 + (index + 0.5) * width for place in range(len(results))]
            axes.bar(places, rates, width, label=name)
        axes.set(ylabel="TFLOP/s", title=f"{direction} on {card}")
        axes.set_xticks(range(len(results)), [w.name for w in results], rotation=45, ha="right")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(names))
    figure.savefig(path, dpi=120)


def plot_speedups(results: Results, card: str, path: Path) -> None:
    """Each group's mean ratio to torch's default, and the range of its rows."""
    from matplotlib.figure import Figure

    def ratios(group: str, direction: str) -> list[float]:
        rows = (row for w, row in results.items() if w.group == group and "default" in row)
        return [ratio for row in rows if (ratio := _ratio(row, "default", direction))]

    groups = [x for x in dict.fromkeys(w.group for w in results) if ratios(x, "forward")]
    figure = Figure(figsize=(8, 1.4 + 0.5 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for index, direction in enumerate(_DIRECTIONS):
        for row, group in enumerate(groups):
            if not (found := ratios(group, direction)):
                continue
            mean, place = statistics.geometric_mean(found), row + 0.38 * (index - 0.5)
            label = direction if row == 0 else None
            axes.barh(place, mean - 1, 0.36, left=1, color=f"C{index}", label=label)
            axes.hlines(place, min(found), max(found), color="black", linewidth=0.8)
            axes.text(max(found) * 1.04, place, f"{mean:.2f}x", va="center", fontsize=9)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.1)
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.set(
        title=f"Speed-up over torch's SDPA on {card}",
        xlabel="geometric mean, and range of the workloads",
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)
