"""Inputs for the tests, and the comparison with float64."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

import cute_attn
from cute_attn import accuracy

ROOT = Path(__file__).parent.parent
HALVES = [torch.float16, torch.bfloat16]


def operands(
    device, batch, heads, queries, dim, keys=None, dim_v=None, kv_heads=None, dtype=torch.bfloat16
):
    keys = queries if keys is None else keys
    kv_heads, dim_v = kv_heads or heads, dim_v or dim
    shapes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, dim_v)]
    return [torch.randn(batch, *shape, device=device, dtype=dtype) for shape in shapes]


@contextmanager
def new_memory_is_nan():
    """Fresh memory is often zero, which hides what a kernel never wrote."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # Makes torch.empty fill with NaN.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def ours(inputs, grad_out, **options):
    with new_memory_is_nan():
        return accuracy.results(cute_attn.sdpa, inputs, grad_out, **options)


def assert_accurate(inputs, grad_out=None, **options):
    """Checks the output and the gradients, and returns them."""
    if grad_out is None:
        grad_out = torch.randn_like(accuracy.unfused(*inputs, **options))
    found = ours(inputs, grad_out, **options)
    exact = accuracy.results(accuracy.unfused, inputs, grad_out, torch.float64, **options)
    baseline = accuracy.results(accuracy.unfused, inputs, grad_out, **options)
    assert [result.dtype for result in found] == [result.dtype for result in baseline]
    wrong = [error for error in accuracy.errors(found, exact, baseline) if not error.ok]
    assert not wrong, f"{wrong} at {[tuple(x.shape) for x in inputs]}"
    return found


def run_python(*arguments, prefix=(), **keywords):
    command = [*prefix, sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **keywords)
