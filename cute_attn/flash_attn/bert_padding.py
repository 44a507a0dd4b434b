"""Moves tokens between a padded batch and packed sequences. All three are differentiable."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens of (batch, rows, ...) at which either mask is not 0. It waits for the GPU.

    Returns them, their indices in the flattened batch, `cu_seqlens`, the longest length, and each
    sequence's count of tokens in `attention_mask` alone.
    """
    for name, mask in (("attention_mask", attention_mask), ("unused_mask", unused_mask)):
        if mask is not None and mask.shape != hidden_states.shape[:2]:
            raise ValueError(
                f"cute_attn: {name} is {tuple(mask.shape)}; it takes hidden_states' (batch, rows), "
                f"{tuple(hidden_states.shape[:2])}"
            )
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    lengths = F.pad(kept.sum(1, dtype=torch.int32), (1, 0))
    (indices,) = kept.flatten().nonzero(as_tuple=True)
    return (
        index_first_axis(hidden_states.flatten(0, 1), indices),
        indices,
        lengths.cumsum(0, dtype=torch.int32),
        int(lengths.max()),
        used.sum(1, dtype=torch.int32),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Puts the tokens back where `unpad_input` found them, among zeros."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    padded[indices] = hidden_states
    return padded.view(batch, seqlen, *hidden_states.shape[1:])
