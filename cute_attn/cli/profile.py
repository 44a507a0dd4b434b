"""Profile this project's kernels with Nsight Compute."""

import argparse
import csv
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from cute_attn.cli import workloads
from cute_attn.cli.console import CommandError, require_gpu, show, table

_DEFAULT_SHAPE = [4, 16, 4096, 128]
_METRICS = {
    "time": "gpu__time_duration.sum",
    "tensor pipe active": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "DRAM throughput": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "L2 throughput": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "L1 and shared throughput": "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "registers": "launch__registers_per_thread",
    "shared wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "bank conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
}
_STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workloads.add_arguments(parser)
    parser.add_argument("--pass", dest="direction", choices=workloads.PRODUCTS, default="forward")
    parser.add_argument("--output", type=Path, help="default: <workload>-<pass>.ncu-rep")


def _find_ncu() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if ncu := shutil.which("ncu") or shutil.which("ncu", path=toolkit):
        return ncu
    raise CommandError(
        "ncu was not found. Install Nsight Compute (https://developer.nvidia.com/nsight-compute) "
        "and put ncu on PATH, or set CUDA_HOME to a toolkit that has it."
    )


def run_ncu(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    output = done.stdout + done.stderr
    if "ERR_NVGPUCTRPERM" in output:
        raise CommandError(
            "ncu may not read this GPU's counters. Run as root (in a container, with "
            "--cap-add=SYS_ADMIN), or have the nvidia module loaded with "
            "NVreg_RestrictProfilingToAdminUsers=0. See https://developer.nvidia.com/ERR_NVGPUCTRPERM"
        )
    if done.returncode:
        raise CommandError(f"ncu failed:\n{output.strip()}")
    return done.stdout


def _number(text: str) -> float:
    return float(text.replace(",", ""))


def _top_stalls(kernel: dict[str, str]) -> str:
    stalls = {
        match[1]: _number(value)
        for name, value in kernel.items()
        if (match := _STALL.fullmatch(name)) and match[1] != "selected"
    }
    total = sum(stalls.values())
    top = sorted(stalls, key=lambda reason: -stalls[reason])[:4]
    return "\n".join(f"{reason} {stalls[reason] / total:.0%}" for reason in top)


def summarize(raw_csv: str) -> None:
    """Prints the main figures of ncu's raw page: names, then units, then a row per kernel."""
    units, *kernels = csv.DictReader(line for line in raw_csv.splitlines() if line.startswith('"'))

    def figure(kernel: dict[str, str], metric: str) -> str:
        if not kernel.get(metric):
            return "-"
        value = _number(kernel[metric])
        return f"{value:,.{0 if value.is_integer() else 2}f} {units[metric]}".strip()

    summary = table("", *(kernel["Kernel Name"].removeprefix("cute_attn_") for kernel in kernels))
    for label, metric in _METRICS.items():
        summary.add_row(label, *(figure(kernel, metric) for kernel in kernels))
    summary.add_row("top stalls", *map(_top_stalls, kernels))
    show(summary)


def run(options: argparse.Namespace) -> int:
    workload, *others = workloads.selected(options, _DEFAULT_SHAPE)
    if others:
        raise CommandError(f"profile takes one workload, not {1 + len(others)}")
    if options.direction not in workload.passes:
        raise CommandError(f"{workload.name} has no {options.direction} pass")
    ncu = _find_ncu()
    require_gpu("profile")
    report = str(options.output or f"{workload.name}-{options.direction}")
    report = report.removesuffix(".ncu-rep") + ".ncu-rep"
    show(f"Profiling the {options.direction} of {workload}")
    run_ncu(
        *(ncu, "--set=full", "--clock-control=none", "--profile-from-start=off"),
        *("--kernel-name=regex:^cute_attn_", "--force-overwrite", f"--export={report}"),
        *(sys.executable, "-m", "cute_attn.cli.profiled"),
        *(json.dumps(asdict(workload)), options.direction, options.kernel),
    )
    summarize(run_ncu(ncu, f"--import={report}", "--page=raw", "--csv"))
    show(f"The whole report is in {report}; open it with ncu-ui.")
    return 0
