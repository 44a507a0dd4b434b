"""The process that `profile` runs under ncu: one pass of one workload, after a warm-up."""

import json
import sys

import torch

import cute_attn
from cute_attn.cli.measure import calls_of
from cute_attn.cli.workloads import Workload


def main(workload_json: str, direction: str) -> None:
    inputs = Workload(**json.loads(workload_json)).inputs("cuda")
    call = calls_of(cute_attn.sdpa, inputs)[direction]
    call()
    with torch.cuda.profiler.profile():
        call()
        torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
