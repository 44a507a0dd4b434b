"""The process that `profile` runs under ncu: one pass of one workload, after a warm-up."""

import json
import sys

import torch

from cute_attn.cli.contestants import OURS, lineup
from cute_attn.cli.measure import calls_of, inputs_of, settings_of
from cute_attn.cli.workloads import Workload


def main(workload_json: str, direction: str, kernel: str) -> None:
    workload = Workload(**json.loads(workload_json))
    with settings_of(workload):
        attention = lineup([], kernel)[OURS](workload)
        call = calls_of(attention, inputs_of(workload, "cuda"))[direction]
        call()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
