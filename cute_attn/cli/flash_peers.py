"""FlashAttention-3 and -4 as contestants, where they are installed."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from cute_attn.cli import steps
from cute_attn.cli.layouts import Attention, Excused
from cute_attn.cli.workloads import Workload

_FORWARD_OF_FA3 = "fa3_fwd_interface"  # PyPI has only this, and a source build has both passes.


def _first_installed(*names: str) -> ModuleType:
    for name in names:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    raise NotImplementedError(f"cannot import {' or '.join(names)}")


def _on_dense_batches(flash_attn_func: Callable[..., Any], workload: Workload) -> Attention:
    if workload.layout or workload.mask or workload.dropout or workload.transform == "alibi":
        raise NotImplementedError("runs on dense batches, with no option but causal and softcap")
    if workload.dtype == "fp32" or max(workload.dim, workload.dim_v) > 256:
        raise NotImplementedError("takes neither float32 nor head dims over 256")
    if workload.causal and workload.seq_q != workload.seq_k:
        raise NotImplementedError("aligns a causal mask to the bottom right")

    def attention(
        *tensors: Tensor, is_causal: bool, softcap: float = 0.0, enable_gqa: bool = True
    ) -> Tensor:
        rows_first = (x.transpose(1, 2) for x in tensors)
        result = flash_attn_func(
            *rows_first, causal=is_causal, softcap=softcap, deterministic=workload.deterministic
        )
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out.transpose(1, 2)

    return attention


def fa3(workload: Workload) -> Attention:
    module = _first_installed("flash_attn_interface", _FORWARD_OF_FA3)
    return Excused(
        steps.contiguous(workload, module.flash_attn_with_kvcache)
        if workload.step_lengths
        else _on_dense_batches(module.flash_attn_func, workload),
        from_backward=module.__name__ == _FORWARD_OF_FA3,
        # It multiplies an FP8 cache in 8 bits, which the rule would never pass.
        from_accuracy=workload.dtype == "fp8",
    )


def fa4(workload: Workload) -> Attention:
    if workload.dtype == "fp8":
        raise NotImplementedError("takes no FP8 tensors on Hopper")
    return _on_dense_batches(_first_installed("flash_attn.cute").flash_attn_func, workload)
