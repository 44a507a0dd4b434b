"""Gives an op that the library defines its CPU, fake and autograd kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cute_attn import _torch
from cute_attn._errors import UnsupportedError
from cute_attn._ops.supervision import supervise

Kernel = Callable[..., tuple[Tensor, ...]]

_LIBRARY = torch.library.Library("cute_attn", "IMPL")


def needs_graph(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and _torch.any_requires_grad(*arguments)


def refuse_tangents(*arguments: Any) -> None:
    if _torch.is_in_forward_ad() and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    ):
        raise UnsupportedError("cute_attn: forward-mode AD is not supported")


def _needs_the_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """A tracer or a subclass must meet the op itself, and another op's kernel builds no graph."""
    return (
        torch.compiler.is_compiling()
        or _torch.is_transformed()
        or _torch.is_jit_tracing()
        or torch.overrides.has_torch_function(arguments)
        or _torch.is_below_autograd()
    )


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    """For an op that has no gradient."""


def _refuse_double_backward(ctx: Any, *grads: Any) -> Any:
    raise UnsupportedError("cute_attn: double backward is not supported")


def _register_kernels(
    op: Any, fake: Callable[..., Any], reference: Callable[..., Any] | None
) -> Any:
    def on_one_device(*arguments: Any) -> Any:
        # A single tensor on meta brings a call here, whatever the others are on.
        first, *others = (x.device for x in arguments if isinstance(x, Tensor))
        for device in others:
            if device != first:
                raise ValueError(f"cute_attn: the tensors are on both {first} and {device}")
        return fake(*arguments)

    def on_cpu(*arguments: Any) -> Any:
        assert reference is not None
        with torch.autocast("cpu", enabled=False):
            # The results take the dtypes and strides that the fake kernel promises.
            promised, results = fake(*arguments), reference(*arguments)
            if isinstance(promised, Tensor):
                return promised.copy_(results)
            return tuple(empty.copy_(x) for empty, x in zip(promised, results, strict=True))

    torch.library.register_fake(op, on_one_device)
    if reference:
        torch.library.register_kernel(op, "cpu", on_cpu)
    return supervise(op)


def complete_for_inference(
    op: Any, fake: Callable[..., Any], reference: Callable[..., Any] | None = None
) -> Any:
    """For an op whose callers see to it that no gradient is needed. Returns the op's handle."""
    _LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    return _register_kernels(op, fake, reference)


def recorder(run: Kernel, save: Callable[..., None], differentiate: Callable[..., Any]) -> Kernel:
    """Returns `run` as one node of autograd's graph, at the level of torch.func that is current."""

    class Recorded(_torch.SingleLevelFunction):
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            results = run(*arguments)
            save(ctx, arguments, results)
            return results

    apply: Kernel = Recorded.apply  # type: ignore[attr-defined]
    return apply


def complete(
    op: Any,
    fake: Kernel,
    reference: Kernel,
    save: Callable[..., None] = _save_nothing,
    differentiate: Callable[..., Any] = _refuse_double_backward,
) -> Kernel:
    """Registers the kernels, and returns the way to call the op."""

    def unrecorded(*arguments: Any) -> Any:
        with _torch.below_autograd():
            return op(*arguments)

    def within_a_node(*arguments: Any) -> Any:
        if not _torch.is_transformed():
            return unrecorded(*arguments)
        # autograd has switched both modes off, but the outer levels record too.
        with torch.enable_grad(), _torch.set_forward_ad_enabled(True):
            return unrecorded(*arguments)

    apply = recorder(within_a_node, save, differentiate)

    def recorded(*arguments: Any) -> Any:
        return apply(*arguments) if needs_graph(*arguments) else unrecorded(*arguments)

    def autograd_kernel(*arguments: Any) -> Any:
        # What register_autograd makes fails under torch.func.grad, and drops tangents silently.
        refuse_tangents(*arguments)
        with _torch.enable_single_level_autograd_function():
            return recorded(*arguments)

    def call(*arguments: Any) -> Any:
        # The dispatcher would only come back to `recorded`, at the cost of some microseconds.
        return op(*arguments) if _needs_the_dispatcher(arguments) else recorded(*arguments)

    _register_kernels(op, fake, reference)
    _LIBRARY.impl(op, autograd_kernel, "Autograd")
    return call
