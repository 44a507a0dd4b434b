"""Gives an op that the library defines its CPU, fake and autograd kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import cute_attn.library  # noqa: F401  (defines the ops)

Kernel = Callable[..., tuple[Tensor, ...]]

_LIBRARY = torch.library.Library("cute_attn", "IMPL")
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # torch is retiring it.


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_graph(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _needs_the_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """A tracer or a subclass must meet the op itself, and another op's kernel builds no graph."""
    return (
        _is_jit_tracing()
        or torch.overrides.has_torch_function(arguments)
        or torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)
    )


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    """For an op that has no gradient."""


def _refuse_double_backward(ctx: Any, *grads: Any) -> Any:
    raise NotImplementedError("cute_attn: double backward is not supported")


def _register_on_cpu(op: Any, fake: Kernel, plain: Kernel) -> None:
    def on_cpu(*arguments: Any) -> tuple[Tensor, ...]:
        with torch.autocast("cpu", enabled=False):
            # The results take the dtypes and strides that the fake kernel promises.
            pairs = zip(fake(*arguments), plain(*arguments), strict=True)
            return tuple(empty.copy_(result) for empty, result in pairs)

    torch.library.register_kernel(op, "cpu", on_cpu)


def complete_for_inference(op: Any, fake: Callable[..., Any], plain: Kernel | None = None) -> None:
    """For an op whose callers see to it that no gradient is needed."""
    torch.library.register_fake(op, fake)
    _LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    if plain:
        _register_on_cpu(op, fake, plain)


def complete(
    op: Any,
    fake: Kernel,
    plain: Kernel,
    save: Callable[..., None] = _save_nothing,
    differentiate: Callable[..., Any] = _refuse_double_backward,
) -> Kernel:
    """Registers the kernels, and returns the way to call the op."""

    torch.library.register_fake(op, fake)
    _register_on_cpu(op, fake, plain)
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

    def unrecorded(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    class Recorded(torch.autograd.Function):
        """What register_autograd makes, less its trips between Python and the dispatcher."""

        backward = staticmethod(differentiate)

        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            results = unrecorded(*arguments)
            save(ctx, arguments, results)
            return results

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments)
        if is_transformed():
            return Transformable.apply(*arguments)
        if _needs_the_dispatcher(arguments):
            return op(*arguments)
        return Recorded.apply(*arguments) if needs_graph(*arguments) else unrecorded(*arguments)

    return call
