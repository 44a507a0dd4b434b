"""Bridges to other libraries. Each is imported, and takes effect, only when it is asked for."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("distributed", "flash_registry", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
