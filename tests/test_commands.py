"""`python -m cute_attn`, and the example."""

import json
import os
import re
import shutil
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import groupby
from types import ModuleType

import pytest
import torch
from support import ROOT, run_python
from torch.autograd import forward_ad

import cute_attn
from cute_attn import flash_attn
from cute_attn.cli import (
    contestants,
    info,
    main,
    masks,
    profile,
    report,
    steps,
    sweep,
    timing,
    workloads,
)
from cute_attn.cli.console import CommandError
from cute_attn.cli.measure import measure

SMALL = workloads.Workload("small", "mine", 2, 4, 2, 48, 64, 16, 8, causal=True)


def test_check_is_the_default():
    done = run_python("-m", "cute_attn")
    assert done.returncode == 0, done.stderr
    assert "PASSED" in done.stdout and "dV" in done.stdout and "backward" in done.stdout
    assert "cuBLAS" not in done.stderr
    assert ("No CUDA GPU" in done.stdout) != torch.cuda.is_available()


def test_check_fails_on_a_wrong_result(monkeypatch, capsys):
    right = contestants.cute_attn.sdpa
    monkeypatch.setattr(contestants.cute_attn, "sdpa", lambda *x, **k: 1.1 * right(*x, **k))
    assert main(["--shape", "1,2,64,32"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_info(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert torch.__version__ in out and "CUTLASS 4." in out and "sm80_backward_d128" in out


def test_info_names_the_version_and_the_driver(tmp_path, monkeypatch):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580.65.06\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = info.environment()
    assert (found["cute_attn"], found["driver"]) == (cute_attn.__version__, "580.65.06")
    smi.unlink()
    assert info.environment()["driver"] == "none"


def test_example():
    done = run_python("-m", "examples.model_new")
    assert done.stdout.count("ModelNew matches Model") == 2, done.stderr


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_training_example(layout):
    done = run_python("-m", "examples.train_gpt", "--layout", layout, "--steps", 6)
    assert "The losses agree" in done.stdout and "tokens/s" in done.stdout, done.stderr


def test_generating_example():
    done = run_python("-m", "examples.generate")
    assert done.stdout.count(" ms -> ") == 2, done.stderr


def test_serving_example():
    done = run_python("-m", "examples.serve")
    assert "The tokens match" in done.stdout and "tokens/s" in done.stdout, done.stderr


def test_sliding_tile_example():
    done = run_python("-m", "examples.sliding_tile")
    assert "The outputs agree" in done.stdout and "density=" in done.stdout, done.stderr


def test_triangle_example():
    done = run_python("-m", "examples.triangle")
    assert "The outputs and gradients agree" in done.stdout, done.stderr


def test_a_step_of_an_engine_is_checked():
    layout = "step 1x40:70 3x1:5..90"
    for dtype, dim_v in (("bf16", 32), ("fp8", 32), ("bf16", 16)):
        sizes = 4, 4, 2, 40, 90, 32, dim_v
        step = workloads.Workload("", "", *sizes, dtype, backward=False, layout=layout)
        entries = contestants.lineup(["default"])
        entries["open"] = lambda x: steps.paged(x, partial(cute_attn.paged_sdpa, is_causal=False))
        outcomes = measure(step, entries, "cpu")
        assert outcomes["cute_attn"].microseconds and not outcomes["cute_attn"].wrong
        assert outcomes["open"].wrong and outcomes["default"].refusal
    assert sorted(step.step_lengths) == [(1, 5), (1, 48), (1, 90), (40, 70)]


@pytest.mark.parametrize(
    ("dtype", "layout"), [("fp8", ""), ("bf16", "8bit"), ("fp8", "8bit step 1x40:70 1x1:90")]
)
def test_8bit_workloads_are_checked(dtype, layout):
    sizes = 2, 2, 2, 90, 90, 32, 32
    workload = workloads.Workload("", "", *sizes, dtype, backward=False, layout=layout)
    entries = contestants.lineup(["default"])
    entries["scaled"] = partial(entries["cute_attn"], scale=0.2)
    outcomes = measure(workload, entries, "cpu")
    assert outcomes["cute_attn"].microseconds and not outcomes["cute_attn"].wrong
    assert outcomes["scaled"].wrong and bool(outcomes["default"].refusal) == (dtype == "fp8")


def test_derivatives_are_checked_and_timed(capsys):
    def lacking_a_tangent(query, key, value, **options):
        return cute_attn.sdpa(query, key, forward_ad.unpack_dual(value).primal, **options)

    workload = replace(SMALL, layout="derivatives")
    entries = contestants.lineup(["default", "math"]) | {"lacking": lambda _: lacking_a_tangent}
    outcomes = measure(workload, entries, "cpu")
    assert outcomes["lacking"].wrong and not outcomes["cute_attn"].wrong
    assert list(outcomes["math"].microseconds) == ["forward", "backward", "tangent", "second"]
    report.print_tables({workload: outcomes}, "CPU")
    assert capsys.readouterr().out.count(" forwards") == 2


@pytest.mark.parametrize("example", ["mean_flow", "gradient_penalty"])
def test_examples_of_derivatives(example):
    done = run_python(f"examples/{example}.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "The losses agree" in done.stdout and " ms" in done.stdout, done.stderr


def test_dit_example():
    done = run_python("examples/dit.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "The results agree" in done.stdout and done.stdout.count(" ms ") == 5, done.stderr


@pytest.mark.parametrize("transform", ["softcap", "alibi"])
def test_transforms_are_checked_and_timed_beside_the_bare_call(transform):
    workload = replace(SMALL, dtype="fp32", transform=transform)
    outcomes = measure(workload, contestants.lineup(["default", "bare"]), "cpu")
    assert outcomes["cute_attn"].errors and not outcomes["cute_attn"].wrong
    assert outcomes["bare"].wrong and "backward" in outcomes["bare"].microseconds
    assert outcomes["default"].refusal


@pytest.mark.parametrize(
    ("peer", "name", "passes"),
    [
        ("fa3", "fa3_fwd_interface", 1),
        ("fa3", "flash_attn_interface", 2),
        ("fa4", "flash_attn.cute", 2),
    ],
)
def test_flash_attention_runs_the_passes_that_it_has(monkeypatch, peer, name, passes):
    def flash_attn_func(*tensors, **options):
        assert passes == 2 or not tensors[0].requires_grad
        out = flash_attn.flash_attn_func(*tensors, **options)
        return (out, None) if peer == "fa4" else out

    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
    module.flash_attn_func = flash_attn_func
    workload = replace(SMALL, seq_k=48, dim_v=16, transform="softcap")
    outcome = measure(workload, contestants.lineup([peer]), "cpu")[peer]
    assert list(outcome.microseconds) == ["forward", "backward"][:passes]
    assert "bottom right" in measure(SMALL, contestants.lineup([peer]), "cpu")[peer].refusal


def test_listed_workloads():
    rows = {row.name: row for row in workloads.listed()}
    assert len(rows) == 109
    assert rows["d128-s4k"].flop("forward") == 4 * 4 * 16 * 4096**2 * 128
    assert rows["d128-s4k-causal"].flop("backward") == 1.25 * rows["d128-s4k"].flop("forward")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "nonsense"], "no workload 'nonsense'. Groups: dense"),
        (["bench", "--causal"], "go with --shape"),
        (["bench", "--seed", "3"], "goes with --sweep"),
        (["bench", "dense", "--sweep", "3"], "draws its own calls"),
        (["bench", "--sweep", "3", "--peers", "fa2"], "needs the peer"),
        (["bench", "--json", "no/such/folder.json"], "cannot write"),
        (["bench", "--plot", "chart.doc"], "must end in"),
        (["bench", "--chart", "chart.svg", "--peers", "fa2"], "needs the peer"),
        (["check", "--shape", "1,4,8,8", "--kv-heads", "3"], "does not divide"),
        (["profile", "dense"], "takes one workload"),
    ],
)
def test_mistakes(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_only_right_results_are_timed(capsys, tmp_path):
    def refusing(*tensors, **options):
        raise RuntimeError("no kernel")

    def wrong(*tensors, **options):
        return contestants.cute_attn.sdpa(*tensors, **options) + 0.5

    lineup = contestants.lineup(["default"]) | {
        "wrong": lambda _: wrong,
        "refusing": lambda _: refusing,
    }
    results = {SMALL: measure(SMALL, lineup, "cpu")}
    found = json.loads(json.dumps(report.records(results)))[0]["contestants"]
    ours, default = found["cute_attn"]["backward"], found["default"]["backward"]
    assert default["ratio"] == pytest.approx(default["us"] / ours["us"])
    assert found["wrong"]["wrong"] and "forward" not in found["wrong"]
    assert found["refusing"]["refusal"] == "no kernel"

    report.print_tables(results, "CPU")
    assert "WRONG" in capsys.readouterr().out
    for draw in (report.plot, report.plot_speedups):
        draw(results, "CPU", path := tmp_path / f"{draw.__name__}.png")
        assert path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "mask",
    [
        *("padding", "causal_padding", "documents", "window"),
        *("bias", "scattered+bias", "padding:min", "window:-10000"),
    ],
)
def test_masked_workloads_are_checked(mask):
    workload = workloads.Workload("masked", "mine", 3, 2, 2, 160, 160, 16, 16, mask=mask)
    outcome = measure(workload, contestants.lineup([]), "cpu")["cute_attn"]
    assert len(outcome.errors) == 4 + ("bias" in mask) and "backward" in outcome.microseconds


@pytest.mark.parametrize("mask", ["blocks", "small_blocks", "neighbours", "prefix", "padding"])
def test_all_contestants_get_the_same_sparse_mask(mask):
    workload = workloads.Workload("", "", 2, 2, 2, 1024, 1024, 16, 16, mask=mask, layout="sparse")
    outcomes = measure(workload, contestants.lineup(["sdpa"]), "cpu")
    assert all(x.errors and "backward" in x.microseconds for x in outcomes.values())
    dense = masks.dense(mask, workload.mask_sizes, "cpu")
    of_flex = cute_attn.SparseMask.from_flex(masks.for_flex(mask, workload.mask_sizes, "cpu"))
    assert (of_flex.to_dense() == dense).all()
    whole = 4 * 2 * 2 * 1024**2 * 16
    assert workload.flop("forward") == pytest.approx(whole * dense.float().mean().item())


@pytest.mark.parametrize("layout", ["equal", "paged"])
def test_packed_and_paged_workloads_are_checked(layout):
    sizes = (3, 4, 2, 48, 48, 16, 16)
    workload = workloads.Workload(
        "ragged", "mine", *sizes, causal=True, backward=layout == "equal", layout=layout
    )
    outcomes = measure(workload, contestants.lineup(["default", "sdpa"]), "cpu")
    assert all(x.errors and "forward" in x.microseconds for x in outcomes.values())


def test_a_sweep_depends_on_its_seed_alone():
    calls = sweep.drawn(400, 5)
    assert calls == sweep.drawn(400, 5) != sweep.drawn(400, 6)
    assert {call.group for call in calls} == {"causal", "full", "cross", "decode"}
    assert {1, 7, 32} <= {call.heads // call.kv_heads for call in calls}


def test_a_sweep_prints_the_worst_first(capsys):
    small = [x for x in sweep.drawn(400, 0) if x.batch * x.heads * x.seq_q * x.seq_k < 1e5][:20]
    results = {call: measure(call, contestants.lineup(["default"]), "cpu") for call in small}
    assert not any(row["cute_attn"].wrong or row["cute_attn"].refusal for row in results.values())
    sweep.print_worst_first(results, "CPU")
    forward = capsys.readouterr().out.partition("reach")[0]
    ratios = [float(x) for x in re.findall(r"(\d+\.\d\d)x", forward)]
    # On some processors torch's own fp32 kernel misses the accuracy rule, and is then not timed.
    timed = sum(not row["default"].wrong for row in results.values())
    assert len(ratios) == timed > 10 and ratios == sorted(ratios)


def test_sustained_load_runs_each_contestant_in_both_orders():
    log = []

    def call(name, seconds):
        log.append(name)
        time.sleep(seconds)

    calls = {"a": partial(call, "a", 0.05), "b": partial(call, "b", 0.1)}
    times = timing.sustained_race(calls, "cpu")
    assert [name for name, _ in groupby(log)][-3:] == ["a", "b", "a"]
    assert 5e4 <= times["a"] < 1e5 <= times["b"]
    assert log.count("a") > log.count("b") > 15


@pytest.mark.gpu
def test_sweep(capsys):
    assert main(["bench", "--sweep", "2"]) == 0
    assert "of 2 reach" in capsys.readouterr().out


@pytest.mark.gpu
def test_bench(capsys, tmp_path):
    path = tmp_path / "out.json"
    assert main(["bench", "--shape", "2,4,512,64", "--causal", "--json", str(path)]) == 0
    assert "TFLOP/s" in capsys.readouterr().out
    found = json.loads(path.read_text())["results"][0]["contestants"]
    assert found["cute_attn"]["backward"]["tflops"] > 1 and found["fa2"]["forward"]["ratio"] > 0


def test_profile_without_ncu(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert main(["profile"]) == 2
    assert "Install Nsight Compute" in capsys.readouterr().err


def test_profile_without_permission():
    with pytest.raises(CommandError, match="NVreg_RestrictProfilingToAdminUsers=0"):
        profile.run_ncu("sh", "-c", "echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")
def test_profile(capsys, tmp_path):
    path = tmp_path / "kept.ncu-rep"
    status = main(["profile", "--shape", "1,4,512,64", "--pass", "backward", "--output", str(path)])
    out, error = capsys.readouterr()
    if "may not read" in error:
        pytest.skip("needs permission to read the GPU's counters")
    assert status == 0 and path.stat().st_size > 0
    assert "preprocess" in out and "postprocess" in out and "top stalls" in out
    assert " - " not in out, "a metric is missing"
