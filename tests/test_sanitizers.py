"""The tests marked `sanitize`, under compute-sanitizer."""

import os
import shutil

import pytest
from support import run_python

SANITIZER = shutil.which("compute-sanitizer")


@pytest.mark.gpu
@pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "subset"),
    [("memcheck", ""), ("racecheck", "sm90 and not blocked"), ("racecheck", "not sm90 or blocked")],
)
def test_clean(tool, subset):
    done = run_python(
        *(
            "-m",
            "pytest",
            "-q",
            "-m",
            "sanitize",
            "-k",
            subset,
            "-p",
            "no:cacheprovider",
            "tests/test_kernels.py",
        ),
        prefix=[SANITIZER, f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=cute_attn"],
        # With the caching allocator, an access past a tensor would land in its neighbour.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert " passed" in done.stdout and "SUMMARY: 0 " in done.stdout
