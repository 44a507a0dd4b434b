"""The ops on a sparse mask: `dense`, under the bool mask that it stands for."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from cute_attn._sparse import layout


def under_mask(reference: Callable[..., Any], start: int) -> Callable[..., Any]:
    """For a function on dense tensors whose arguments from `start` on are a Call."""

    def run(blocks: Tensor, patterns: Tensor, *arguments: Any) -> Any:
        lengths = arguments[start].shape[2], arguments[start + 1].shape[2]
        return reference(*arguments, visible=layout.to_dense(blocks, patterns, lengths))

    return run


def to_sparse(mask: Tensor) -> tuple[Tensor, Tensor]:
    blocks, patterns = layout.of_dense(mask)
    unused = layout.FIRST_PARTIAL + blocks.numel() - len(patterns)
    return blocks, F.pad(patterns, (0, 0, 0, 0, 0, unused))
