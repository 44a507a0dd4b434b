"""A protein model's triangle attention, checked and timed beside torch's SDPA.

Each row of the pair representation attends along itself. All rows share one learned bias, and each
has a key mask of its own, so the two broadcast differently.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

import cute_attn

HEADS, HEAD_DIM = 4, 32
TOLERANCE = 2e-2  # Of the relative L2 distance between two results in bfloat16.


def by_torch(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """Its fused kernels take one mask, and four dims."""
    q, k, v, joined = (x.flatten(0, 1) for x in (query, key, value, bias.where(mask, -torch.inf)))
    return F.scaled_dot_product_attention(q, k, v, joined).reshape(query.shape)


def by_cute_attn(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    return cute_attn.sdpa(query, key, value, mask, bias=bias)


def main() -> None:
    device, residues = ("cuda", 512) if torch.cuda.is_available() else ("cpu", 48)
    torch.manual_seed(0)
    shape = 1, residues, HEADS, residues, HEAD_DIM
    *leaves, grad_out = (
        torch.randn(size, dtype=torch.bfloat16, device=device, requires_grad=True)
        for size in (shape, shape, shape, (1, 1, HEADS, residues, residues), shape)
    )
    mask = torch.rand(1, residues, 1, 1, residues, device=device) < 0.9

    def step(attention: Callable[..., Tensor]) -> list[Tensor]:
        out = attention(*leaves, mask)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad_out)]

    names = "out", "dQ", "dK", "dV", "dbias"
    for name, found, expected in zip(names, step(by_cute_attn), step(by_torch), strict=True):
        distance = float((found.float() - expected).norm() / expected.float().norm())
        if not distance <= TOLERANCE:
            raise SystemExit(f"{name} differs by {distance:.1e}")
    before, after = (
        Timer("step(attention)", globals={"step": step, "attention": x}).timeit(5).mean * 1e3
        for x in (by_torch, by_cute_attn)
    )
    print(
        f"The outputs and gradients agree at {shape} on {device}: "
        f"{before:.2f} ms -> {after:.2f} ms forward and backward, {before / after:.1f}x"
    )


if __name__ == "__main__":
    main()
