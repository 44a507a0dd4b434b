"""The tests marked `sanitize`, under compute-sanitizer."""

import os
import shutil

import pytest
from support import run_python

SANITIZER = shutil.which("compute-sanitizer")


@pytest.mark.gpu
@pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "file", "subset"),
    [
        ("memcheck", "kernels", ""),
        ("memcheck", "packed", ""),
        ("memcheck", "kvcache", ""),
        ("memcheck", "paged", ""),
        ("memcheck", "uneven_work", ""),
        ("memcheck", "small_backward", ""),
        ("memcheck", "unfused", ""),
        ("memcheck", "8bit_kernels", ""),
        ("memcheck", "tangent_kernels", ""),
        # In parts that can run side by side.
        ("racecheck", "kernels", "sm90_forward or sm90_wide_forward"),
        ("racecheck", "kernels", "sm90_decode"),
        ("racecheck", "paged", "each_kernel and (latent or d128)"),
        ("racecheck", "kernels", "sm90_backward and not pre_post"),
        ("racecheck", "kernels", "pre_post"),
        ("racecheck", "packed", "pre_post"),
        ("racecheck", "tangent_kernels", ""),
        ("racecheck", "kernels", "sm90_unfused"),
        ("racecheck", "kernels", "sm80_unfused"),
        ("racecheck", "kernels", "sm80_decode or sm80_fp32"),
        ("racecheck", "kernels", "sm80_small"),
        ("racecheck", "kernels", "not (sm90 or unfused or sm80_decode or sm80_fp32 or sm80_small)"),
    ],
)
def test_clean(tool, file, subset):
    selection = ("-m", "sanitize and gpu", "-k", subset, f"tests/test_{file}.py")
    done = run_python(
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", *selection),
        prefix=[SANITIZER, f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=cute_attn"],
        # With the caching allocator, an access past a tensor would land in its neighbour.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert " passed" in done.stdout and "SUMMARY: 0 " in done.stdout
