"""Gives an op that the library defines its CPU, fake and autograd kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cute_attn import _torch
from cute_attn._errors import UnsupportedError
from cute_attn._ops.supervision import supervise

Kernel = Callable[..., tuple[Tensor, ...]]

_LIBRARY = torch.library.Library("cute_attn", "IMPL")
_has_met_a_dual_level = False


def needs_graph(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and _torch.any_requires_grad(*arguments)


class Rules(NamedTuple):
    """An op's derivatives. In place of a function, a string says why there is none."""

    save: Callable[[Any, Any, Any], None]  # It takes the context, the arguments and the results.
    pull_back: Callable[..., Any] | str  # It takes the context, and the results' gradients.
    # It takes the arguments and the results without their tangents, and the arguments' tangents.
    push_forward: Callable[[Any, Any, Any], Any] | str

    @staticmethod
    def refusing(reason: str) -> "Rules":
        return Rules(lambda *unused: None, reason, reason)


def _has_tangents(arguments: tuple[Any, ...]) -> bool:
    """A compiled graph enters its dual level unknown to Python, so after meeting one, as tracing
    does, this asks the tensors every time. That takes microseconds, which other programs should not
    pay.
    """
    global _has_met_a_dual_level
    _has_met_a_dual_level |= _torch.is_in_forward_ad()
    if not (_has_met_a_dual_level or _torch.is_transformed()):
        return False
    return any(_unpacked(x)[1] is not None for x in arguments)


def _unpacked(argument: Any) -> tuple[Any, Tensor | None]:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        primal, tangent = forward_ad.unpack_dual(argument, level=0)
        return primal, tangent
    return argument, None


def _needs_the_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """A tracer or a subclass must meet the op itself, and another op's kernel builds no graph."""
    return (
        torch.compiler.is_compiling()
        or _torch.is_transformed()
        or _torch.is_jit_tracing()
        or torch.overrides.has_torch_function(arguments)
        or _torch.is_below_autograd()
    )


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


def recorder(run: Kernel, save: Callable[..., None], pull_back: Callable[..., Any] | str) -> Kernel:
    """Returns `run` as one node of autograd's graph, at the level of torch.func that is current."""
    apply: Kernel = _node(run, save, pull_back).apply
    return apply


def _node(run: Kernel, save: Callable[..., None], pull_back: Callable[..., Any] | str) -> Any:
    def refuse(ctx: Any, *grads: Any) -> Any:
        raise UnsupportedError(f"cute_attn: {pull_back}")

    class Recorded(_torch.SingleLevelFunction):
        backward = staticmethod(refuse if isinstance(pull_back, str) else pull_back)

        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            results = run(*arguments)
            save(ctx, arguments, results)
            return results

    return Recorded


def _dual_recorder(run: Kernel, rules: Rules) -> Kernel:
    """As `recorder`, for arguments with tangents."""
    push_forward = rules.push_forward

    def refuse(*arguments: Any) -> Any:
        raise UnsupportedError(f"cute_attn: {push_forward}")

    def save(ctx: Any, arguments: Any, results: Any) -> None:
        rules.save(ctx, arguments, results)
        ctx.set_materialize_grads(False)
        ctx.primals = arguments, results

    def jvp(ctx: Any, *tangents: Any) -> Any:
        assert callable(push_forward)
        # autograd has switched forward mode off, and an outer level would then lose its tangents.
        with _torch.set_forward_ad_enabled(True):
            arguments, results = (
                [_unpacked(x)[0] for x in some] for some in vars(ctx).pop("primals")
            )
            return push_forward(arguments, results, tangents)

    if isinstance(push_forward, str):
        return refuse
    node = _node(run, save, rules.pull_back)
    node.jvp = staticmethod(jvp)
    apply: Kernel = node.apply
    return apply


def complete(op: Any, fake: Kernel, reference: Kernel, rules: Rules) -> Kernel:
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

    apply = recorder(within_a_node, rules.save, rules.pull_back)
    apply_to_duals = _dual_recorder(within_a_node, rules)

    def recorded(*arguments: Any) -> Any:
        return apply(*arguments) if needs_graph(*arguments) else unrecorded(*arguments)

    def autograd_kernel(*arguments: Any) -> Any:
        # What register_autograd makes fails under torch.func.grad, and drops tangents silently.
        with _torch.enable_single_level_autograd_function():
            return (apply_to_duals if _has_tangents(arguments) else recorded)(*arguments)

    def call(*arguments: Any) -> Any:
        # The dispatcher would only come back to `recorded`, at the cost of some microseconds.
        return op(*arguments) if _needs_the_dispatcher(arguments) else recorded(*arguments)

    _register_kernels(op, fake, reference)
    _LIBRARY.impl(op, autograd_kernel, "Autograd")
    return call
