"""scikit-build-core, plus NVIDIA's compiler packages on a machine that has no suitable toolkit."""

from typing import Any

import toolchain
from scikit_build_core import build


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *toolchain.packages()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *toolchain.packages()]


def __getattr__(hook: str) -> Any:
    return getattr(build, hook)
