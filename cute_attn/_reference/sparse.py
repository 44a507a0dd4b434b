"""The ops on a sparse mask: `dense`, under the bool mask that it stands for."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from cute_attn._call import BACKWARD_LEAD, Call
from cute_attn._reference import dense
from cute_attn._sparse import layout


def _visible(blocks: Tensor, patterns: Tensor, call: Call) -> Tensor:
    return layout.to_dense(blocks, patterns, (call.query.shape[2], call.key.shape[2]))


def forward(blocks: Tensor, patterns: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return dense.forward(*arguments, visible=_visible(blocks, patterns, Call(*arguments)))


def backward(blocks: Tensor, patterns: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments[BACKWARD_LEAD:])
    return dense.backward(*arguments, visible=_visible(blocks, patterns, call))


def to_sparse(mask: Tensor) -> tuple[Tensor, Tensor]:
    blocks, patterns = layout.of_dense(mask)
    unused = layout.FIRST_PARTIAL + blocks.numel() - len(patterns)
    return blocks, F.pad(patterns, (0, 0, 0, 0, 0, unused))
