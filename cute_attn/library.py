"""Loads the compiled library, and tells what it holds."""

import json
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


def _find() -> Path:
    # Inside a checkout the sources shadow the installed package, which has the library.
    for folder in pkgutil.extend_path([str(Path(__file__).parent)], "cute_attn"):
        if (path := Path(folder, "libcute_attn.so")).exists():
            return path
    raise ImportError("cute_attn is not built: run `pip install .` in its checkout")


# A variant also tells these of its features as flags, two of them under released names.
_FLAGS = {name: name for name in ("all_keys", "packed", "decodes", "whole_heads", "defers")}
_FLAGS |= {"blocked": "unfused", "does_chores": "fuses_pre_post"}

ARITHMETICS_OF_8_BITS = ("int8", "e4m3")

PATH = _find()
torch.ops.load_library(str(PATH))


def build_info() -> dict[str, Any]:
    """The CUDA and CUTLASS versions, the targets and the variants of this build."""
    info: dict[str, Any] = json.loads(torch.ops.cute_attn.build_info())
    for variant in info["variants"]:
        variant["fp32"] = variant["arithmetic"] not in ("half", *ARITHMETICS_OF_8_BITS)
        variant["dtypes"] = ["fp32"] if variant["fp32"] else ["fp16", "bf16"]
        if variant["arithmetic"] == "e4m3" and "decodes" not in variant["features"]:
            variant["dtypes"] = ["e4m3"]
        variant |= {flag: feature in variant["features"] for flag, feature in _FLAGS.items()}
    return info


@contextmanager
def restricted(variants: str = "", shared_kib: int = 0, scratch_kib: int = 0) -> Iterator[None]:
    """Plans use only variants that match a regex and fit a size of shared memory.

    For tests and tuning: `shared_kib=99` runs the tiles of an sm86 on any card, and a small
    `scratch_kib` cuts a small problem into chunks. It acts on the whole process, and does not nest.
    """
    variants = variants.replace("blocked", "unfused")  # Released programs know them by that word.
    torch.ops.cute_attn.restrict_variants(variants, shared_kib * 1024, scratch_kib * 1024)
    try:
        yield
    finally:
        torch.ops.cute_attn.restrict_variants("", 0, 0)
