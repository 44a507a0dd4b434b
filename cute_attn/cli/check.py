"""Run forward and backward, compare with float64, and time them beside torch."""

import argparse

import torch

from cute_attn.cli import contestants, workloads
from cute_attn.cli.console import CommandError, show, table
from cute_attn.cli.contestants import OURS
from cute_attn.cli.measure import Outcome, measure

_GPU_SHAPE, _CPU_SHAPE = [4, 16, 4096, 128], [1, 4, 256, 64]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workloads.add_arguments(parser)


def _report(ours: Outcome, peer: Outcome) -> None:
    errors = table("error against float64", OURS, "torch", "allowed", "")
    for index, error in enumerate(ours.errors):
        theirs = f"{peer.errors[index].measured:.1e}" if peer.errors else "-"
        verdict = "ok" if error.ok else "WRONG"
        errors.add_row(error.name, f"{error.measured:.1e}", theirs, f"{error.allowed:.1e}", verdict)
    times = table("time", OURS, "torch", "speed-up")
    for direction, time in ours.microseconds.items():
        other = peer.microseconds.get(direction)
        rest = (f"{other:.0f} us", f"{other / time:.2f}x") if other else ("-", "-")
        times.add_row(direction, f"{time:.0f} us", *rest)
    show(errors, times)


def run(options: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        show("No CUDA GPU found: running the reference version on the CPU, not the kernels.")
    failed = False
    for workload in workloads.selected(options, _GPU_SHAPE if on_gpu else _CPU_SHAPE):
        show(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: {workload}")
        lineup = contestants.lineup(["default"], options.kernel)
        outcomes = measure(workload, lineup, "cuda" if on_gpu else "cpu")
        if refusal := outcomes[OURS].refusal:
            raise CommandError(refusal)
        _report(outcomes[OURS], outcomes["default"])
        failed |= outcomes[OURS].wrong
    show("FAILED" if failed else "PASSED")
    return int(failed)
