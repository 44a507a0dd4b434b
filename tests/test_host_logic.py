"""Builds and runs the C++ tests in tests/host, which need no GPU and no nvcc."""

import os
import subprocess

import pytest
from support import ROOT

FLAGS = ["-std=c++20", "-O1", "-Wall", "-Werror", "-fsanitize=undefined", "-fno-sanitize-recover"]
COMPILE = [os.environ.get("CXX", "c++"), *FLAGS, f"-I{ROOT / 'csrc'}"]


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    sources = [x for x in ROOT.glob("csrc/*/*.cpp") if x.parent.name not in ("api", "runtime")]
    library = tmp_path_factory.mktemp("host") / "libplanner.so"
    subprocess.run([*COMPILE, "-shared", "-fPIC", *sources, "-o", library], check=True)
    return library


@pytest.mark.parametrize(
    "source", sorted(ROOT.glob("tests/host/*.cpp")), ids=lambda path: path.stem
)
def test_host(source, tmp_path, request):
    libraries = [request.getfixturevalue("planner")] if "planning.h" in source.read_text() else []
    program = tmp_path / source.stem
    subprocess.run([*COMPILE, source, *libraries, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
