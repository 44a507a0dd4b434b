"""The ops for a call with no option but the causal mask, which take the least host time.

They serve eager calls on ordinary CUDA tensors. Whatever traces or intercepts ops meets those of
attention.py, so these need no rules for it.
"""

from typing import Any

import torch
from torch import Tensor

from cute_attn import _torch
from cute_attn._call import OPEN, Call
from cute_attn._ops import attention, fakes
from cute_attn._ops.registration import complete_for_inference, recorder

_OPS = torch.ops.cute_attn

infer = complete_for_inference(_OPS.plain.default, lambda *call: fakes.forward(*call)[0])
_forward = complete_for_inference(_OPS.plain_forward.default, fakes.forward)
_backward = complete_for_inference(
    _OPS.plain_backward.default, lambda *arguments: fakes.input_gradients(*arguments[3:6])
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # A checkpoint may recompute this call by the general op, which saves the same in this order.
    ctx.save_for_backward(*output, *inputs[:3])
    ctx.options = inputs[3:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: None) -> tuple[Any, ...]:
    if grad_out is None:
        return (None,) * 5
    deterministic = torch.are_deterministic_algorithms_enabled()
    if type(grad_out) is Tensor and not torch.is_grad_enabled() and not _torch.is_intercepted():
        return *_backward(grad_out, *ctx.saved_tensors, *ctx.options, deterministic), None, None
    (out, lse, query, key, value), (scale, is_causal) = ctx.saved_tensors, ctx.options
    call = Call(
        query, key, value, mask=None, slopes=None, sinks=None, seed=None, scale=scale, softcap=0.0,
        dropout_p=0.0, left=OPEN, right=0 if is_causal else OPEN, bottom_right=False,
        deterministic=deterministic, family=0,
    )  # fmt: skip
    return *attention.backward(grad_out, None, out, lse, False, *call)[:3], None, None


recorded_forward = recorder(_forward, _save, _differentiate)
