"""The choice of a compiler, on machines made of a stand-in nvcc and driver."""

import importlib.util
import subprocess
import sys

import pytest
from support import ROOT

SCRIPT = ROOT / "cmake" / "toolchain.py"
NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release {release}, V{release}.1" && exit
echo "$@" > {log}
[ {works} = True ] || {{ echo "exception specification of rsqrt is incompatible" >&2; exit 1; }}
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns the toolchain module, as it sees such a machine."""
    for name in ("CUDAHOSTCXX", "NVCC_CCBIN", "CXX", "CUTE_ATTN_ANY_DRIVER"):
        monkeypatch.delenv(name, raising=False)

    def make(toolkit=None, works=True, driver=None, glibc="2.36"):
        spec = importlib.util.spec_from_file_location("toolchain", SCRIPT)
        spec.loader.exec_module(toolchain := importlib.util.module_from_spec(spec))
        nvcc = tmp_path / "nvcc"
        nvcc.write_text(NVCC.format(release=toolkit, works=works, log=tmp_path / "arguments"))
        nvcc.chmod(0o755)
        toolchain._toolkit_nvcc = lambda: toolkit and str(nvcc)
        toolchain._packaged_nvcc = lambda: None
        toolchain.driver_cuda = lambda: driver
        monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
        return toolchain

    return make


@pytest.mark.parametrize(
    ("facts", "from_pypi"),
    [
        ({"toolkit": "13.0", "driver": 13}, None),
        ({"toolkit": "12.8", "driver": 12}, None),
        ({"toolkit": "12.9", "driver": 13}, None),
        ({}, "13.0"),
        ({"toolkit": "12.4", "driver": 13}, "13.0"),
        ({"glibc": "2.43"}, "13.2"),
        ({"toolkit": "13.0", "works": False, "glibc": "2.43"}, "13.2"),
    ],
)
def test_a_compiler_that_suits(machine, facts, from_pypi):
    expected = [f"nvidia-cuda-nvcc=={from_pypi}.*"] if from_pypi else []
    assert machine(**facts).packages()[:1] == expected


@pytest.mark.parametrize("toolkit", [None, "12.4", "13.0"])
def test_an_old_driver_stops_the_build(machine, toolkit):
    with pytest.raises(SystemExit, match=r"driver to 580 or later, or install the CUDA toolkit 12"):
        machine(toolkit, driver=12).packages()


def test_without_isolation_it_says_what_to_install(machine):
    with pytest.raises(SystemExit, match=r"(?s)rsqrt.*pip install 'nvidia-cuda-nvcc==13\.2"):
        machine("13.0", works=False, glibc="2.43").chosen_nvcc()


@pytest.mark.parametrize("compiler", ["g++-13", "ccache g++-13 -pthread"])
def test_nvcc_gets_the_users_compiler(machine, monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert machine("13.0").chosen_nvcc() == str(tmp_path / "nvcc")
    assert "-ccbin g++-13 " in (tmp_path / "arguments").read_text()


@pytest.mark.parametrize(("any_driver", "expected"), [("", "12"), ("1", "None")])
def test_the_driver_is_asked_for_its_version(tmp_path, any_driver, expected):
    source = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12080; return 0; }'
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    found = subprocess.check_output(
        [sys.executable, "-c", "import toolchain; print(toolchain.driver_cuda())"],
        env={"LD_LIBRARY_PATH": tmp_path, "CUTE_ATTN_ANY_DRIVER": any_driver},
        cwd=SCRIPT.parent,
        text=True,
    )
    assert found.strip() == expected
