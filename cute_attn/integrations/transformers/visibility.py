"""Which keys each query of a layer sees, in the form that the kernels take fastest."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Offsets(NamedTuple):
    """Of the sequences in a batch whose rows lie end to end, as `varlen_sdpa` takes them."""

    queries: Tensor
    keys: Tensor
    longest_query: int | Tensor
    longest_key: int | Tensor

    @staticmethod
    def of(documents: Tensor) -> "Offsets":
        """From (batch, tokens) numbers that change between sequences. This waits for the GPU."""
        starts = documents.diff(prepend=documents[:, :1] - 1).flatten().nonzero()[:, 0]
        offsets = torch.nn.functional.pad(starts, (0, 1), value=documents.numel()).int()
        longest = int(offsets.diff().max())
        return Offsets(offsets, offsets, longest, longest)

    def as_mask(self, batch: int, queries: int, keys: int) -> Tensor:
        def sequence_of(offsets: Tensor, length: int) -> Tensor:
            tokens = torch.arange(batch * length, device=offsets.device).view(batch, 1, 1, length)
            return torch.searchsorted(offsets, tokens, right=True)

        return sequence_of(self.queries, queries).mT == sequence_of(self.keys, keys)


class Visibility(NamedTuple):
    """A query sees the keys that all of the fields allow. The first four are `sdpa`'s arguments."""

    mask: Tensor | None = None
    is_causal: bool = False
    window: tuple[int | None, int | None] | None = None
    causal_align: str = "bottom_right"
    offsets: Offsets | None = None
    # The caller gave no mask, so positions that restart may mark the start of a new sequence.
    follows_positions: bool = False

    def as_mask(self, like: Tensor) -> Tensor:
        """All in one bool mask, where `like` is (batch, 1, queries, keys) and `mask` is bool."""
        batch, _, queries, keys = like.shape
        diagonal = torch.arange(queries, device=like.device)[:, None]
        diagonal = diagonal + (keys - queries if self.causal_align == "bottom_right" else 0)
        columns = torch.arange(keys, device=like.device)
        left, right = self.window or (None, None)
        seen = like.new_ones((), dtype=torch.bool) if self.mask is None else self.mask
        if left is not None:
            seen = seen & (columns >= diagonal - left)
        if self.is_causal or right is not None:
            seen = seen & (columns <= diagonal + (0 if self.is_causal else right or 0))
        if self.offsets is not None:
            seen = seen & self.offsets.as_mask(batch, queries, keys)
        return seen.expand(like.shape)


def documents_in(positions: Tensor) -> Tensor:
    """Numbers the sequences in a row of positions, which count up from one first position.

    That is 0 or, in RoBERTa's family, the row's own first. Any other pattern is a single sequence.
    """
    starts = positions == torch.where((positions == 0).any(), 0, positions[:, :1])
    is_packed = (starts[:, 1:] | (positions.diff() == 1)).all()
    return (starts & is_packed).cumsum(-1)


def offsets_in(positions: Tensor) -> Offsets | None:
    """None if the positions are those of a single sequence. This waits for the GPU."""
    documents = documents_in(positions)
    return Offsets.of(documents) if documents[0, 0] != documents[0, -1] else None


def same_document(documents: Tensor) -> Tensor:
    return documents[:, None, :, None] == documents[:, None, None, :]


def both(first: Tensor | None, second: Tensor) -> Tensor:
    """One mask that does what two do. The first may be additive, and the second is bool."""
    if first is None:
        return second
    return first & second if first.dtype == torch.bool else first.where(second, -math.inf)
