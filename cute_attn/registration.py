"""Gives an op that the library defines its CPU, fake and autograd kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from cute_attn import library
from cute_attn.errors import UnsupportedError

Kernel = Callable[..., tuple[Tensor, ...]]

_LIBRARY = torch.library.Library("cute_attn", "IMPL")
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_is_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # torch is retiring it.


def is_jit_tracing() -> bool:
    return not torch.compiler.is_compiling() and _is_tracing()


def is_exporting() -> bool:
    """Within torch.compile, torch 2.11's own `is_exporting` is always true."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_graph(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def refuse_tangents(*arguments: Any) -> None:
    if forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    ):
        raise UnsupportedError("cute_attn: forward-mode AD is not supported")


def _needs_the_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """A tracer or a subclass must meet the op itself, and another op's kernel builds no graph."""
    return (
        torch.compiler.is_compiling()
        or is_transformed()
        or _is_tracing()
        or torch.overrides.has_torch_function(arguments)
        or torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)
    )


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    """For an op that has no gradient."""


def _refuse_double_backward(ctx: Any, *grads: Any) -> Any:
    raise UnsupportedError("cute_attn: double backward is not supported")


def _register_kernels(op: Any, fake: Callable[..., Any], plain: Kernel | None) -> None:
    def on_one_device(*arguments: Any) -> Any:
        # A single tensor on meta brings a call here, whatever the others are on.
        first, *others = (x.device for x in arguments if isinstance(x, Tensor))
        for device in others:
            if device != first:
                raise ValueError(f"cute_attn: the tensors are on both {first} and {device}")
        return fake(*arguments)

    def on_cpu(*arguments: Any) -> tuple[Tensor, ...]:
        assert plain is not None
        with torch.autocast("cpu", enabled=False):
            # The results take the dtypes and strides that the fake kernel promises.
            pairs = zip(fake(*arguments), plain(*arguments), strict=True)
            return tuple(empty.copy_(result) for empty, result in pairs)

    library.supervise(op)
    torch.library.register_fake(op, on_one_device)
    if plain:
        torch.library.register_kernel(op, "cpu", on_cpu)


def complete_for_inference(op: Any, fake: Callable[..., Any], plain: Kernel | None = None) -> None:
    """For an op whose callers see to it that no gradient is needed."""
    _register_kernels(op, fake, plain)
    _LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")


def complete(
    op: Any,
    fake: Kernel,
    plain: Kernel,
    save: Callable[..., None] = _save_nothing,
    differentiate: Callable[..., Any] = _refuse_double_backward,
) -> Kernel:
    """Registers the kernels, and returns the way to call the op."""

    def unrecorded(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    class Recorded(torch.autograd.function._SingleLevelFunction):
        """One node of autograd's graph, at the level of torch.func that is current."""

        backward = staticmethod(differentiate)

        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            if is_transformed():
                # autograd has switched both modes off, but the outer levels record too.
                with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                    results = unrecorded(*arguments)
            else:
                results = unrecorded(*arguments)
            save(ctx, arguments, results)
            return results

    recorded = Recorded.apply  # type: ignore[attr-defined]

    def autograd_kernel(*arguments: Any) -> Any:
        # What register_autograd makes fails under torch.func.grad, and drops tangents silently.
        refuse_tangents(*arguments)
        if not needs_graph(*arguments):
            return unrecorded(*arguments)
        with enable_single_level_autograd_function():
            return recorded(*arguments)

    def call(*arguments: Any) -> Any:
        if _needs_the_dispatcher(arguments):
            return op(*arguments)
        # This saves a trip between Python and the dispatcher.
        return recorded(*arguments) if needs_graph(*arguments) else unrecorded(*arguments)

    _register_kernels(op, fake, plain)
    _LIBRARY.impl(op, autograd_kernel, "Autograd")
    return call
