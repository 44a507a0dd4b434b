"""Time workloads beside torch's back ends and other peers."""

import argparse
import importlib.util
import json
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from cute_attn.cli import contestants, info, report, sweep, timing, workloads
from cute_attn.cli.console import CommandError, require_gpu
from cute_attn.cli.contestants import OURS, PEERS
from cute_attn.cli.measure import measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workloads.add_arguments(parser)
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="default: all of them, or in a sweep 'default'"
    )
    parser.add_argument(
        "--sweep",
        type=workloads.positive,
        metavar="N",
        help="time N calls drawn at random, worst first",
    )
    parser.add_argument("--seed", type=int, help="of the sweep; default: 0")
    parser.add_argument(
        "--sustained",
        action="store_true",
        help="call each contestant back to back, for a second at a time",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="the same, of each group's speed-up"
    )


def _check_destinations(options: argparse.Namespace) -> None:
    """Before the run, so that no measurement is lost."""
    for path in (options.json, options.plot, options.chart):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise CommandError(f"cannot write {path}: name a file in a folder that exists")
    for flag, path in (("--plot", options.plot), ("--chart", options.chart)):
        if path and path.suffix not in (".png", ".svg", ".pdf"):
            raise CommandError(f"{flag} {path}: the name must end in .png, .svg or .pdf")
        if path and not importlib.util.find_spec("matplotlib"):
            raise CommandError(f"{flag} needs matplotlib: pip install matplotlib")
    if options.chart and "default" not in options.peers:
        raise CommandError("--chart needs the peer 'default'")


def _chosen(options: argparse.Namespace) -> list[workloads.Workload]:
    listed = workloads.selected(options, None)
    if not options.sweep:
        if options.seed is not None:
            raise CommandError("--seed goes with --sweep")
        return listed
    if options.names or options.shape:
        raise CommandError("--sweep draws its own calls, and takes no workload or --shape")
    return sweep.drawn(options.sweep, options.seed or 0)


def run(options: argparse.Namespace) -> int:
    chosen = _chosen(options)
    if options.peers is None:
        options.peers = ["default"] if options.sweep else list(PEERS)
    if options.sweep and "default" not in options.peers:
        raise CommandError("--sweep needs the peer 'default'")
    _check_destinations(options)
    require_gpu("bench")
    lineup = contestants.lineup(options.peers, options.kernel)
    race = timing.sustained_race if options.sustained else timing.race
    results: report.Results = {}
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=len(chosen))
        for workload in chosen:
            progress.update(task, description=f"{workload.name:20}")
            results[workload] = measure(workload, lineup, "cuda", race)
            torch.cuda.empty_cache()
            progress.advance(task)

    card = torch.cuda.get_device_name() + (", sustained" if options.sustained else "")
    (sweep.print_worst_first if options.sweep else report.print_tables)(results, card)
    if options.json:
        document = {
            "environment": info.environment(),
            "sustained": options.sustained,
            "results": report.records(results),
        }
        options.json.write_text(json.dumps(document, indent=1) + "\n")
    if options.plot:
        report.plot(results, card, options.plot)
    if options.chart:
        report.plot_speedups(results, card, options.chart)
    ours = [outcomes[OURS] for outcomes in results.values()]
    return int(any(one.wrong for one in ours) or all(one.refusal for one in ours))
