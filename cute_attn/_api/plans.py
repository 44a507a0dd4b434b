"""`explain`, which tells how `sdpa` would run a call."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from cute_attn import library
from cute_attn._api.attention import bind_any_dtype, sdpa
from cute_attn._api.options import Options, is_causal_bias
from cute_attn._call import with_determinism
from cute_attn._ops import attention as ops
from cute_attn._sparse.mask import SparseMask

_TENSORS = ("query", "key", "value", "attn_mask", "bias")


@dataclass(frozen=True)
class Launch:
    """The main kernel of one pass."""

    kernel: str
    tile: tuple[int, int]  # (queries, keys)
    blocks: int
    threads: int
    splits: int
    shared_bytes: int
    workspace_bytes: int
    precision: str | None = None  # It is "8bit" if the kernel multiplies in 8 bits.

    def __str__(self) -> str:
        return (
            f"{self.kernel}: tiles of {self.tile[0]} queries x {self.tile[1]} keys, "
            f"{self.blocks} blocks of {self.threads} threads, {self.splits} split(s), "
            f"{self.shared_bytes / 2**10:.0f} KiB shared, "
            f"{self.workspace_bytes / 2**20:.1f} MiB workspace"
            + (", in 8 bits" if self.precision else "")
        )


@dataclass(frozen=True)
class Plan:
    """A pass is None if it launches no kernel, as on the CPU or the backward of an 8-bit call."""

    copies: tuple[str, ...]
    forward: Launch | None = None
    backward: Launch | None = None
    mask_gradient: Launch | None = None

    def __str__(self) -> str:
        launches = {
            name: launch for name, launch in vars(self).items() if isinstance(launch, Launch)
        }
        lines = [f"{name:14}{launch}" for name, launch in launches.items()]
        lines = lines or ["no kernel: the call is empty, or runs as plain PyTorch on the CPU"]
        return "\n".join([*lines, f"{'copies':14}{', '.join(self.copies) or 'none'}"])


def _launch(found: dict[str, Any]) -> Launch:
    return Launch(
        found["name"], (found["queries"], found["keys"]), found["blocks"], found["threads"],
        found["splits"], found["shared_bytes"], found["scratch_bytes"],
        "8bit" if found["arithmetic"] in library.ARITHMETICS_OF_8_BITS else None,
    )  # fmt: skip


def _is_copy(used: torch.Tensor | None, given: Any) -> bool:
    if used is None or given is None or is_causal_bias(given):
        return False
    return isinstance(given, SparseMask) or used.data_ptr() != given.data_ptr()


def explain(*arguments: Any, **keywords: Any) -> Plan:
    """Prints and returns the plan for `sdpa` with these arguments, without running its kernels."""
    bound = inspect.signature(sdpa).bind(*arguments, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    options = Options(*(given[name] for name in Options._fields))
    on_gpu = isinstance(given["query"], torch.Tensor) and given["query"].is_cuda
    with torch.random.fork_rng([given["query"].device] if on_gpu else []):  # Dropout draws a seed.
        query, key, value, mask, bias = (given[name] for name in _TENSORS)
        call, sparsity, *_ = bind_any_dtype(query, key, value, mask, options, bias)
    call = with_determinism(call)

    used = (*call[:3], None if sparsity else call.mask, call.mask)
    copies = [name for name, x in zip(_TENSORS, used, strict=True) if _is_copy(x, given[name])]
    found: dict[str, Any] = {"passes": [], "copies": []}
    if on_gpu:
        mask_needs_grad = call.mask is not None and call.mask.requires_grad
        infers = ops.infers(call) and not (options.return_lse or sparsity)
        found = ops.explain(call, sparsity, mask_needs_grad, infers)
    is_bias_alone = mask is None or sparsity is not None  # The op then has it as its mask.
    copies += ["bias" if x == "attn_mask" and is_bias_alone else x for x in found["copies"]]
    plan = Plan(tuple(dict.fromkeys(copies)), *map(_launch, found["passes"]))
    print(plan)
    return plan
