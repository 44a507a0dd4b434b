"""The op that merges attention over disjoint sets of keys, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from cute_attn._ops.registration import Rules, complete
from cute_attn._reference import dense

_FIRST_ORDER_ONLY = "merge supports neither double backward nor forward-mode AD"


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Any) -> None:
    ctx.save_for_backward(*inputs)


backward = complete(
    torch.ops.cute_attn.merge_backward.default,
    lambda grad_out, grad_lse, *parts: tuple(x.new_empty(x.shape) for x in parts),
    dense.merge_backward,
    Rules.refusing(_FIRST_ORDER_ONLY),
)
forward = complete(
    torch.ops.cute_attn.merge.default,
    lambda *parts: tuple(x.new_empty(x.shape[1:]) for x in parts),
    dense.merge,
    Rules(_save, lambda ctx, *grads: backward(*grads, *ctx.saved_tensors), _FIRST_ORDER_ONLY),
)
