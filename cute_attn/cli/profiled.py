"""The process that `profile` runs under ncu: one pass of one workload, after a warm-up."""

import json
import sys
from functools import partial

import torch

import cute_attn
from cute_attn.cli.measure import calls_of, settings_of
from cute_attn.cli.workloads import Workload


def main(workload_json: str, direction: str, kernel: str) -> None:
    workload = Workload(**json.loads(workload_json))
    with settings_of(workload):
        call = calls_of(partial(cute_attn.sdpa, kernel=kernel), workload.inputs("cuda"))[direction]
        call()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
