"""The choices that the CMake scripts make, and what the package ships."""

import os
import shutil
import subprocess
import sysconfig

import pytest
from support import ROOT

from cute_attn import library

CMAKE = shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake")


def run_script(name, tmp_path, cards=None, **environment):
    """Runs a script on a machine whose nvidia-smi lists `cards`, or fails."""
    smi = tmp_path / "nvidia-smi"
    smi.write_text(f"#!/bin/sh\nprintf '{cards}'\n" if cards else "#!/bin/sh\nexit 9\n")
    smi.chmod(0o755)
    driver = tmp_path / "driver.cmake"
    driver.write_text(f"cmake_minimum_required(VERSION 3.26)\ninclude({ROOT}/cmake/{name}.cmake)\n")
    environment["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run([CMAKE, "-P", driver], capture_output=True, text=True, env=environment)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("cards", "arch_list", "expected"),
    [
        (None, "", "SASS 80;90, PTX 80"),
        ("8.9\\n8.6\\n8.9\\n", "", "SASS 86;89, PTX 0"),
        ("8.9\\n", "12.0;9.0a 8.0", "SASS 80;90;120, PTX 0"),
        (None, "7.5;8.6+PTX", "SASS 86, PTX 80"),
        (None, "Hopper", "SASS 90, PTX 80"),
        (None, "Turing;Ampere", "SASS 80;86, PTX 80"),
        (None, "Ampere+Tegra Ada", "SASS 87;89, PTX 80"),
        (None, "All", "SASS 80;86;87;89;90;100;120, PTX 80"),
        ("8.9\\n", "Auto", "SASS 89, PTX 0"),
        ("7.5\\n", "", "needs compute capability 8.0"),
        (None, "sm_90", "holds 'sm_90'"),
    ],
)
def test_architectures(tmp_path, cards, arch_list, expected):
    assert expected in run_script("architectures", tmp_path, cards, TORCH_CUDA_ARCH_LIST=arch_list)


def test_max_jobs(tmp_path):
    assert "with 7 jobs" in run_script("jobs", tmp_path, MAX_JOBS="7")


@pytest.mark.skipif(
    library.PATH.is_relative_to(ROOT / "cute_attn"), reason="not an installed build"
)
def test_cutlass_licence_is_installed():
    assert "NVIDIA" in (library.PATH.parent / "licenses" / "CUTLASS.txt").read_text()
