"""`SparseMask`, a bool mask that is stored by blocks."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cute_attn import _torch
from cute_attn._api.arguments import integer
from cute_attn._api.shapes import unexpanded
from cute_attn._sparse import flex, layout


def _checked_bool(name: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.bool:
        kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"cute_attn: {name} must be a bool tensor, not {kind}")
    return tensor


def _checked_block_size(given: Any) -> layout.Pair:
    pair = given if isinstance(given, tuple | list) else (given, given)
    sizes = [integer("block_size", size) for size in pair]
    if len(sizes) != 2 or any(size <= 0 or size % layout.WORD for size in sizes):
        raise ValueError(
            f"cute_attn: block_size is {given!r}; "
            f"it takes (rows, keys), each a positive multiple of {layout.WORD}"
        )
    return sizes[0], sizes[1]


@dataclass(frozen=True, eq=False, repr=False)
class SparseMask:
    """A bool mask that `sdpa` takes in `attn_mask`'s place. Make one with a `from_` method.

    Its memory grows with the number of blocks, plus a bit for each score of the partial ones. The
    fields are private; layout.py describes the first two.
    """

    blocks: Tensor
    patterns: Tensor
    lengths: layout.Pair | None  # None fits any queries and keys that end in the last blocks.

    @staticmethod
    def from_blocks(keep: Tensor, block_size: int | tuple[int, int]) -> "SparseMask":
        """From whole blocks. It does not wait for the GPU.

        Args:
            keep: bool (batch, heads, row blocks, key blocks); True attends. The leading dims
                broadcast as those of `attn_mask` do. The last blocks may overhang the sequences.
            block_size: (rows, keys), or one number for both. They are multiples of 16.
        """
        if _checked_bool("keep", keep).dim() < 2:
            raise ValueError(
                f"cute_attn: keep has shape {tuple(keep.shape)}; "
                "it takes (batch, heads, row blocks, key blocks)"
            )
        size = _checked_block_size(block_size)
        return SparseMask(*layout.of_whole_blocks(unexpanded(keep, inner=2), size), None)

    @staticmethod
    def from_dense(mask: Tensor) -> "SparseMask":
        """From a bool mask, as `attn_mask` takes it. It waits for the GPU."""
        mask = unexpanded(torch.atleast_2d(_checked_bool("mask", mask)))
        lengths = mask.shape[-2], mask.shape[-1]
        return SparseMask(*layout.of_dense(mask), lengths)

    @staticmethod
    def from_flex(block_mask: Any) -> "SparseMask":
        """From FlexAttention's `BlockMask`. It waits for the GPU, and needs no compiler.

        The `mask_mod` is evaluated on the partial blocks alone. A batch or head dim of 1
        broadcasts, so there it is evaluated at index 0.
        """
        return SparseMask(*flex.read(block_mask))

    @property
    def block_size(self) -> tuple[int, int]:
        return layout.block_size_of(self.patterns)

    @property
    def shape(self) -> torch.Size:
        """That of the bool mask which it stands for."""
        rows, keys = self.block_size
        lengths = self.lengths or (self.blocks.shape[-2] * rows, self.blocks.shape[-1] * keys)
        return torch.Size([*self.blocks.shape[:-2], *lengths])

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    @property
    def density(self) -> float:
        """The share of blocks that are not hidden. Reading it waits for the GPU."""
        return int((self.blocks != layout.HIDDEN).count_nonzero()) / max(self.blocks.numel(), 1)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SparseMask":
        blocks, patterns = (
            x.to(device=device, non_blocking=non_blocking) for x in (self.blocks, self.patterns)
        )
        return replace(self, blocks=blocks, patterns=patterns)

    def to_dense(self) -> Tensor:
        return layout.to_dense(self.blocks, self.patterns, (self.shape[-2], self.shape[-1]))

    def draw(self, *index: int, width: int = 32) -> str:
        """One head as text: `#` where all is visible, `.` where nothing is, and `+` in between.

        Args:
            index: of the leading dims, as in `draw(batch, head)`. Those left out are 0.
            width: the most characters to a side. Each stands for one block, or for several.
        """
        leading = self.blocks.dim() - 2
        if len(index) > leading:
            raise IndexError(f"cute_attn: {index} are too many indices for {tuple(self.shape)}")
        if self.blocks.numel() == 0:
            return ""
        head = self.blocks[index + (0,) * (leading - len(index))]
        flags = torch.stack([head != layout.HIDDEN, head != layout.OPEN]).float()
        step = layout.block_count(max(head.shape), width)
        has_visible, has_hidden = F.max_pool2d(flags, step, ceil_mode=True).long()
        marks = (has_visible * (2 - has_hidden)).tolist()
        return "\n".join(" ".join(".+#"[mark] for mark in row) for row in marks)

    def _has_values(self) -> bool:
        return not (self.blocks.is_meta or _torch.is_fake(self.blocks))

    def __repr__(self) -> str:
        density = f", density={self.density:.1%}" if self._has_values() else ""
        sizes = f"shape={tuple(self.shape)}, block_size={self.block_size}"
        return f"SparseMask({sizes}{density}, device='{self.device}')"

    def __str__(self) -> str:
        return f"{self!r}\n{self.draw()}" if self._has_values() else repr(self)


_torch.register_container(SparseMask, tensors=("blocks", "patterns"), constant="lengths")
