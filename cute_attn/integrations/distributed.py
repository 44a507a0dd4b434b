"""Attention over several GPUs: on DTensors, and through torch's context-parallel ring."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from cute_attn import _torch
from cute_attn._api import attention
from cute_attn._api.options import Options
from cute_attn._call import OPEN, Call, with_determinism
from cute_attn._ops import attention as ops

sharded_sdpa = attention.sdpa  # It takes DTensors itself.

_ring_forward, _ring_backward, _ring_options = _torch.context_parallel_engine()


def ring_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mesh: DeviceMesh,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    deterministic: bool | None = None,
) -> Tensor:
    """`sdpa` on a sequence that torch's `context_parallel` has sharded over a 1-d `mesh`.

    Takes and returns this rank's (batch, heads, rows, dim). Keys and values travel in torch's ring.
    """
    options = Options(
        is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, softcap=softcap,
        deterministic=deterministic,
    )  # fmt: skip
    call, _, folding = attention.bind(query, key, value, None, options)
    out: Tensor = _Ring.apply(*call[:3], call[3:], mesh.get_group(), is_causal)
    return folding.unfold(out) if folding else out


@contextmanager
def _balanced(enabled: bool) -> Iterator[None]:
    """Whether the ring takes each rank to hold a piece from either end of the sequence."""
    before, _ring_options.enable_load_balance = _ring_options.enable_load_balance, enabled
    try:
        yield
    finally:
        _ring_options.enable_load_balance = before


def _step(options: tuple[Any, ...], is_causal: bool, *tensors: Any) -> Call:
    return with_determinism(Call(*tensors, *options)._replace(right=0 if is_causal else OPEN))


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, options, group, is_causal = arguments

        def step(*own: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
            return ops.output_and_lse(_step(options, is_causal, *own))

        # Without a causal mask the order of the pieces does not matter, and torch wants none.
        balanced = is_causal and _ring_options.enable_load_balance
        with _balanced(balanced):
            out, lse = _ring_forward(group, 2, step, *tensors, is_causal)
        ctx.save_for_backward(*tensors, out, lse)
        ctx.settings = options, group, is_causal, balanced
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        options, group, is_causal, balanced = ctx.settings

        def step(grad: Tensor, out: Tensor, logsumexp: Tensor, is_causal: bool, **own: Any) -> Any:
            call = _step(options, is_causal, own["query"], own["key"], own["value"])
            return ops.BACKWARD(grad, None, out, ops.split_lse(logsumexp), False, *call)[:3]

        with _balanced(balanced):
            grads = _ring_backward(group, 2, step, grad_out, "grad", *ctx.saved_tensors, is_causal)
        return *grads, None, None, None
