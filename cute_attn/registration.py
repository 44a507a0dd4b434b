"""Gives an op that the library defines its CPU, fake and autograd kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import cute_attn.library  # noqa: F401  (defines the ops)

Kernel = Callable[..., tuple[Tensor, ...]]


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    """For an op that has no gradient."""


def _refuse_double_backward(ctx: Any, *grads: Any) -> Any:
    raise NotImplementedError("cute_attn: double backward is not supported")


def complete(
    op: Any,
    fake: Kernel,
    plain: Kernel,
    save: Callable[..., None] = _save_nothing,
    differentiate: Callable[..., Any] = _refuse_double_backward,
) -> Kernel:
    """Registers the kernels, and returns the way to call the op."""

    def on_cpu(*arguments: Any) -> tuple[Tensor, ...]:
        with torch.autocast("cpu", enabled=False):
            # The results take the dtypes and strides that the fake kernel promises.
            pairs = zip(fake(*arguments), plain(*arguments), strict=True)
            return tuple(empty.copy_(result) for empty, result in pairs)

    torch.library.register_fake(op, fake)
    torch.library.register_kernel(op, "cpu", on_cpu)
    torch.library.register_autograd(op, differentiate, setup_context=save)

    class Transformable(torch.autograd.Function):
        """What register_autograd makes fails under torch.func.grad, and drops tangents silently."""

        generate_vmap_rule = True
        setup_context = staticmethod(save)
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return op(*arguments)

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            raise NotImplementedError("cute_attn: forward-mode AD is not supported")

    def call(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling() and is_transformed():
            return Transformable.apply(*arguments)
        return op(*arguments)

    return call
