"""Loads the compiled library, tells what it holds, and supervises the calls of its ops."""

import functools
import json
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cute_attn import errors


def _find() -> Path:
    # Inside a checkout the sources shadow the installed package, which has the library.
    for folder in pkgutil.extend_path([str(Path(__file__).parent)], "cute_attn"):
        if (path := Path(folder, "libcute_attn.so")).exists():
            return path
    raise ImportError("cute_attn is not built: run `pip install .` in its checkout")


# A variant also tells these of its features as flags, two of them under released names.
_FLAGS = {name: name for name in ("all_keys", "packed", "decodes", "whole_heads", "defers")}
_FLAGS |= {"blocked": "unfused", "does_chores": "fuses_pre_post"}

PATH = _find()
torch.ops.load_library(str(PATH))

calls = 0  # Of supervised ops, in all threads. Only whether it moves is reliable.


def supervise(op: Any) -> None:
    """Counts the op's calls, and gives its errors their types.

    Compiled graphs and exported programs call the op past all of our functions, so this wraps the
    handle that the op itself calls.
    """
    handle = op._op

    @functools.wraps(handle)
    def supervised(*arguments: Any, **keywords: Any) -> Any:
        global calls
        try:
            results = handle(*arguments, **keywords)
        except RuntimeError as error:
            raise errors.typed(error) from error.__cause__
        calls += 1
        return results

    op._op = supervised


@functools.cache
def refusal_of_card(index: int) -> str | None:
    """Why no kernel of this build can run on a CUDA device, if none can."""
    try:
        torch.ops.cute_attn.require_card(index)
    except RuntimeError as error:
        if not isinstance(refusal := errors.typed(error), errors.UnsupportedError):
            raise
        return str(refusal).removeprefix("cute_attn: ")
    return None


def build_info() -> dict[str, Any]:
    """The CUDA and CUTLASS versions, the targets and the variants of this build."""
    info: dict[str, Any] = json.loads(torch.ops.cute_attn.build_info())
    for variant in info["variants"]:
        variant["fp32"] = variant["arithmetic"] != "half"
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
