"""scikit-build-core, plus NVIDIA's compiler packages on a machine that has no CUDA toolkit."""

import os
import re
import shutil
import subprocess
from typing import Any

from scikit_build_core import build

_OLDEST = (12, 8)  # As in third_party/cuda.cmake.
_PACKAGES = ["cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl"]


def _has_toolkit() -> bool:
    """Looks where CMake does."""
    roots = (os.environ.get(name) for name in ("CUDAToolkit_ROOT", "CUDA_PATH"))
    folders = [f"{root}/bin" for root in roots if root]
    folders += [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None:
        return False
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return release is not None and (int(release[1]), int(release[2])) >= _OLDEST


def _compiler() -> list[str]:
    return [] if _has_toolkit() else [f"nvidia-{name}==13.0.*" for name in _PACKAGES]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_compiler()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_compiler()]


def __getattr__(hook: str) -> Any:
    return getattr(build, hook)
