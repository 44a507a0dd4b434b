"""Sliding-tile attention on a video's latents, checked and timed beside FlexAttention.

The tokens are ordered tile by tile, and a tile sees the 3 x 3 x 3 tiles around it. Each pair of
tiles is then one whole block of the mask. On a GPU the video has 115,200 tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.benchmark import Timer

import cute_attn
from cute_attn import SparseMask

REACH = 1  # In tiles, to each side.
TOLERANCE = 1e-2  # Of the relative L2 distance between two results in bfloat16.


def kept_tiles(grid: tuple[int, int, int], device: str) -> Tensor:
    """At the video's edges the window moves inwards, so that every tile sees as many."""
    places = torch.cartesian_prod(*(torch.arange(size, device=device) for size in grid))
    centres = places.clamp(min=REACH).minimum(places.amax(0) - REACH)
    return ((centres[:, None] - places).abs() <= REACH).all(-1)


def for_flex(keep: Tensor, tile: int) -> BlockMask:
    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return keep[i // tile, j // tile]

    counts = keep.sum(-1).int()[None, None]
    listed = keep.argsort(dim=-1, descending=True, stable=True).int()[None, None]
    no_partial = torch.zeros_like(counts), torch.zeros_like(listed)
    return BlockMask.from_kv_blocks(*no_partial, counts, listed, tile, mask_mod)


def milliseconds(call: Callable[[], object]) -> float:
    return Timer("call()", globals={"call": call}).timeit(3).mean * 1e3


def main() -> None:
    on_gpu = torch.cuda.is_available()
    # 30 x 48 x 80 latents, in tiles of 6 x 8 x 8.
    device, grid, tile, heads = (
        ("cuda", (5, 6, 10), 384, 24) if on_gpu else ("cpu", (3, 4, 5), 16, 2)
    )
    keep = kept_tiles(grid, device)
    mask = SparseMask.from_blocks(keep, (tile, tile))
    print(mask)

    torch.manual_seed(0)
    shape = 1, heads, mask.shape[-1], 128
    query, key, value = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(3))
    flex: Any = torch.compile(flex_attention) if on_gpu else flex_attention
    theirs = partial(flex, query, key, value, block_mask=for_flex(keep, tile))
    ours = partial(cute_attn.sdpa, query, key, value, mask)

    expected = theirs().float()
    distance = float((ours() - expected).norm() / expected.norm())
    if not distance <= TOLERANCE:
        raise SystemExit(f"The outputs differ by {distance:.1e}")
    before, after = milliseconds(theirs), milliseconds(ours)
    making = milliseconds(lambda: SparseMask.from_blocks(keep, (tile, tile)))
    print(
        f"The outputs agree at {shape} on {device}: {before:.2f} ms -> {after:.2f} ms, "
        f"{before / after:.1f}x. Making the mask takes {making:.3f} ms."
    )


if __name__ == "__main__":
    main()
