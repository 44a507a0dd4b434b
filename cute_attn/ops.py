"""Completes the ops that csrc/api defines with their CPU, fake and autograd kernels.

`lse` is (batch, heads, queries, 2): two parts whose sum is the log-sum-exp. One float would lose
the logarithm of the sum beside a huge maximum.
"""

from typing import Any, cast

import torch
from torch import Tensor

import cute_attn.library  # noqa: F401  (defines the ops)
from cute_attn import reference

forward = torch.ops.cute_attn.forward.default
infer = torch.ops.cute_attn.infer.default
backward = torch.ops.cute_attn.backward.default


def attend(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    """`forward`'s output; by way of `infer`, at half the host time, if nothing is recording."""
    tracked = query.requires_grad or key.requires_grad or value.requires_grad
    if (tracked and torch.is_grad_enabled()) or not query.is_cuda or torch.compiler.is_compiling():
        return cast(Tensor, forward(query, key, value, *options)[0])
    return cast(Tensor, infer(query, key, value, *options))


def _empty_in_order_of(like: Tensor, dim: int) -> Tensor:
    """As csrc/api/tensors.cpp allocates: dims in the order of `like`'s, broadcast ones first."""
    strides = like.stride()
    order = sorted(range(3), key=lambda i: (bool(strides[i] != 0), -strides[i]))
    return torch.empty_permuted(
        (*like.shape[:3], dim), (*order, 3), dtype=like.dtype, device=like.device
    )


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> tuple[Tensor, ...]:
    lse = query.new_empty((*query.shape[:3], 2), dtype=reference.working_dtype(query))
    return _empty_in_order_of(query, value.shape[3]), lse


def _fake_backward(grad_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_empty_in_order_of(tensor, tensor.shape[3]) for tensor in arguments[:3])


def _on_cpu(plain: Any, fake: Any) -> Any:
    """A CPU kernel whose results have the dtypes and strides that the fake kernel promises."""

    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        pairs = zip(fake(*arguments), plain(*arguments[:-1]), strict=True)
        return tuple(empty.copy_(result) for empty, result in pairs)

    return kernel


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    no_grads = (None,) * len(ctx.options)
    if grad_out is None:
        return None, None, None, *no_grads
    return *backward(grad_out, *ctx.saved_tensors, *ctx.options), *no_grads


def _refuse_second_order(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("cute_attn: double backward is not supported")


torch.library.register_fake(forward, _fake_forward)
torch.library.register_fake(infer, lambda *arguments: _fake_forward(*arguments)[0])
torch.library.register_fake(backward, _fake_backward)
torch.library.register_kernel(forward, "cpu", _on_cpu(reference.forward, _fake_forward))
torch.library.register_kernel(backward, "cpu", _on_cpu(reference.backward, _fake_backward))
torch.library.register_autograd(forward, _differentiate, setup_context=_save)
torch.library.register_autograd(backward, _refuse_second_order)
