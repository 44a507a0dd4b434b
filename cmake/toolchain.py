"""Chooses an nvcc that suits this machine's driver, C library and C++ compiler.

The build backend asks it which packages to install. CMake runs it, to learn which nvcc to use.
"""

import ctypes
import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_OLDEST = (12, 8)
_DRIVER_FOR = {12: 525, 13: 580}  # By the major version of CUDA.
_PACKAGES = ["cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl"]
_OVERRIDE = "To build for another machine, set CUTE_ATTN_ANY_DRIVER=1."


def driver_cuda() -> int | None:
    """The newest major version of CUDA that the driver runs; None if no driver counts."""
    if os.environ.get("CUTE_ATTN_ANY_DRIVER") == "1":
        return None
    # Unlike nvidia-smi's driver version, this knows of a forward-compatibility package.
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def host_compiler() -> str:
    """nvcc would take `gcc`, whatever CXX says. A launcher may come before the compiler's name."""
    names = ("CUDAHOSTCXX", "NVCC_CCBIN", "CXX")
    command = next(filter(None, map(os.environ.get, names)), "c++")
    return [word for word in shlex.split(command) if not word.startswith("-")][-1]


def _toolkit_nvcc() -> str | None:
    roots = filter(None, map(os.environ.get, ("CUDAToolkit_ROOT", "CUDA_PATH")))
    folders = [
        *(f"{root}/bin" for root in roots),
        os.environ.get("PATH", ""),
        "/usr/local/cuda/bin",
    ]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def _packaged_nvcc() -> str | None:
    try:
        package = importlib.metadata.distribution("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        return None
    return str(package.locate_file("nvidia/cu13/bin/nvcc"))


def objection_to(nvcc: str) -> str | None:
    """Why this nvcc cannot make a library that runs here, and what to do about it."""
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+)\.(\d+)", banner)
    if release is None or (version := (int(release[1]), int(release[2]))) < _OLDEST:
        return f"{nvcc} is older than CUDA 12.8."
    if (driver := driver_cuda()) and driver < version[0]:
        return _old_driver(nvcc, version[0], driver)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.cu").write_text("#include <cmath>\n__global__ void empty() {}\n")
        command = [nvcc, "-ccbin", host_compiler(), "-std=c++20", "-ptx", f"{folder}/empty.cu"]
        command += ["-o", f"{folder}/empty.ptx"]
        trial = subprocess.run(command, capture_output=True, text=True, check=False)
    if trial.returncode == 0:
        return None
    return (
        f"{nvcc} cannot compile an empty kernel with {host_compiler()}. Install a newer CUDA "
        f"toolkit (glibc 2.43 needs 13.2), or set CXX to a compiler that it supports. It says:\n"
        + "\n".join(trial.stderr.splitlines()[:6])
    )


def _old_driver(compiler: str, needed: int, driver: int) -> str:
    update = f"Update the NVIDIA driver to {_DRIVER_FOR.get(needed, 'the newest')} or later"
    toolkit = ", or install the CUDA toolkit 12.8 or 12.9 and put its nvcc on PATH" * (driver == 12)
    return (
        f"Code from {compiler} needs a driver for CUDA {needed}, and this machine's is for CUDA "
        f"{driver}. {update}{toolkit}. {_OVERRIDE}"
    )


def _stop(objections: list[str]) -> SystemExit:
    return SystemExit(
        "\n".join(["cute_attn found no CUDA compiler for this machine.", *objections])
    )


def packages() -> list[str]:
    """What to install: nothing if a toolkit suits, or else NVIDIA's compiler from PyPI."""
    objections = []
    if nvcc := _toolkit_nvcc():
        if (objection := objection_to(nvcc)) is None:
            return []
        objections.append(objection)
    if (driver := driver_cuda()) and driver < 13:  # PyPI has no nvcc for CUDA 12.
        raise _stop([*objections, _old_driver("PyPI's nvcc", 13, driver)])
    # The kernels are tuned with 13.0, whose declaration of rsqrt clashes with that of newer glibcs.
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    return [f"nvidia-{name}=={'13.2' if glibc >= (2, 42) else '13.0'}.*" for name in _PACKAGES]


def chosen_nvcc() -> str:
    objections = []
    for nvcc in filter(None, (_toolkit_nvcc(), _packaged_nvcc())):
        if (objection := objection_to(nvcc)) is None:
            return nvcc
        objections.append(objection)
    if _packaged_nvcc() is None:
        objections.append(f"This installs one: pip install {shlex.join(packages())}")
    raise _stop(objections)


if __name__ == "__main__":
    nvcc = chosen_nvcc()
    sys.stdout.write(";".join([nvcc, host_compiler(), str(nvcc == _packaged_nvcc())]))
