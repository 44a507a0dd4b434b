"""Trains a model on torch's math back end and under `cute_attn.patch()`, and compares the two.

That back end holds the whole score matrix, but is the only one of torch's with a tangent or a
double backward.
"""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import cute_attn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 6
TOLERANCE = 1e-2  # Of the relative difference between two losses, with products in bfloat16.


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Under autocast, the backward of torch's math back end fails after a JVP.
        with torch.autocast(DEVICE, enabled=False):
            out = F.scaled_dot_product_attention(query, key, value)
        projected: Tensor = self.projection(out.transpose(1, 2).flatten(2))
        return projected


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))


def _train(
    model: nn.Module,
    loss_of: Callable[[nn.Module], Tensor],
    attention: AbstractContextManager[object],
) -> tuple[list[float], str]:
    """The losses, and what the median step after the first took."""
    model = copy.deepcopy(model).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(1)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    losses, times = [], []
    with attention:
        for _ in range(STEPS):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = loss_of(model)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            losses.append(loss.item())
            times.append(time.perf_counter())
    peak = f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if DEVICE == "cuda" else ""
    step = statistics.median(end - start for start, end in itertools.pairwise(times))
    return losses, f"{step * 1e3:.0f} ms a step{peak}"


def compare(model: nn.Module, loss_of: Callable[[nn.Module], Tensor]) -> None:
    theirs, their_cost = _train(model, loss_of, sdpa_kernel(SDPBackend.MATH))
    ours, our_cost = _train(model, loss_of, cute_attn.patch())
    for name, losses, cost in (("math", theirs, their_cost), ("cute_attn", ours, our_cost)):
        print(f"{name:10}", *(f"{x:.4f}" for x in losses), f"  {cost}")
    if not all(abs(a - b) <= TOLERANCE * abs(b) for a, b in zip(ours, theirs, strict=True)):
        raise SystemExit("The losses differ")
    print(f"The losses agree on {DEVICE}.")
