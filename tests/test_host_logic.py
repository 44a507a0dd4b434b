"""Builds and runs the C++ tests in tests/host, which need no GPU and no nvcc."""

import os
import subprocess

import pytest
from support import ROOT

FLAGS = ["-std=c++20", "-O1", "-Wall", "-Werror", "-fsanitize=undefined", "-fno-sanitize-recover"]
PLANNING = [x for x in ROOT.glob("csrc/*/*.cpp") if x.parent.name not in ("api", "runtime")]


@pytest.mark.parametrize(
    "source", sorted(ROOT.glob("tests/host/*.cpp")), ids=lambda path: path.stem
)
def test_host(source, tmp_path):
    sources = [source, *PLANNING] if source.stem == "plan" else [source]
    compiler, program = os.environ.get("CXX", "c++"), tmp_path / source.stem
    subprocess.run([compiler, *FLAGS, f"-I{ROOT / 'csrc'}", *sources, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
