"""Trains a small Llama-style model twice, on torch's attention and on cute_attn, and compares.

The documents are the modules of Python's standard library, as bytes. Each row of a batch holds as
many as fit (`packed`), or one and then padding (`padded`); both runs get the same dense mask.
"""

import argparse
import random
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cute_attn

Attention = Callable[..., Tensor]

VOCABULARY, HEAD_DIM, WARM_UP_STEPS = 256, 128, 3
PADDING = -1  # In place of a document's number.


def documents(longest: int) -> Iterator[bytes]:
    """Endless, and the same each time."""
    draw = random.Random(0)
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    while True:
        if text := draw.choice(paths).read_bytes()[: draw.randint(longest // 16, longest)]:
            yield text


def batches(options: argparse.Namespace, device: str) -> list[tuple[Tensor, Tensor]]:
    """Tokens, and the document that each belongs to: (batch, length + 1)."""
    size, packed = options.length + 1, options.layout == "packed"
    texts = documents(size // 4 if packed else size)
    tokens = torch.zeros(options.steps * options.batch, size, dtype=torch.int64)
    owners = torch.full_like(tokens, PADDING)
    for row, owner in zip(tokens, owners, strict=True):
        start = 0
        while start < size and (packed or start == 0):
            text = torch.frombuffer(bytearray(next(texts)[: size - start]), dtype=torch.uint8)
            row[start : start + len(text)], owner[start : start + len(text)] = text, start
            start += len(text)
    return list(zip(*(x.to(device).split(options.batch) for x in (tokens, owners)), strict=True))


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.project = nn.Linear(width, width, bias=False)
        self.expand = nn.Linear(width, 2 * (width * 11 // 4), bias=False)
        self.contract = nn.Linear(width * 11 // 4, width, bias=False)

    def forward(self, x: Tensor, mask: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        q, k = (rotated(heads, cos.to(heads.dtype), sin.to(heads.dtype)) for heads in (q, k))
        out = self.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
        x = x + self.project(out.transpose(1, 2).flatten(2))
        gate, value = self.expand(self.mlp_norm(x)).chunk(2, dim=-1)
        result: Tensor = x + self.contract(F.silu(gate) * value)
        return result


class Model(nn.Module):
    def __init__(self, layers: int, width: int, attention: Attention) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, attention) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False))

    def forward(self, tokens: Tensor, owners: Tensor) -> Tensor:
        """The loss of predicting each next token of a document."""
        predicts = (owners[:, 1:] == owners[:, :-1]) & (owners[:, 1:] != PADDING)
        targets, owners = tokens[:, 1:].where(predicts, -100), owners[:, :-1]
        mask = (owners[:, None, :, None] == owners[:, None, None, :]).tril()
        positions, pairs = (
            torch.arange(n, device=tokens.device) for n in (mask.shape[2], HEAD_DIM // 2)
        )
        angles = positions[:, None, None] * 10_000 ** (-2 * pairs / HEAD_DIM)
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, mask, angles.cos(), angles.sin())
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


@dataclass(frozen=True)
class Run:
    losses: list[float]
    tokens_per_second: float
    peak_gib: float | None


def train(attention: Attention, options: argparse.Namespace, device: str) -> Run:
    on_gpu = device == "cuda"
    torch.manual_seed(0)
    model = Model(options.layers, options.width, attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=on_gpu)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    losses: list[Tensor] = []
    for step, batch in enumerate(batches(options, device)):
        if step == WARM_UP_STEPS:
            losses[-1].item()  # Waits for the device.
            start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    curve = torch.stack(losses).tolist()
    tokens = (options.steps - WARM_UP_STEPS) * options.batch * options.length
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
    return Run(curve, tokens / (time.perf_counter() - start), peak)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = (8192, 2, 8, 1024, 40) if device == "cuda" else (256, 2, 2, 128, 8)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=("packed", "padded"), default="packed")
    for name, size in zip(("length", "batch", "layers", "width", "steps"), sizes, strict=True):
        parser.add_argument(f"--{name}", type=int, default=size, help=f"default here: {size}")
    options = parser.parse_args()
    if options.steps <= WARM_UP_STEPS or options.width % HEAD_DIM or options.length < 64:
        parser.error(
            f"--steps must exceed {WARM_UP_STEPS}, --length 63, and {HEAD_DIM} divide --width"
        )

    theirs = train(F.scaled_dot_product_attention, options, device)
    ours = train(cute_attn.sdpa, options, device)
    print(f"{'loss at step':14}{'torch':>10}{'cute_attn':>12}")
    for step in sorted({*range(0, options.steps, max(options.steps // 10, 1)), options.steps - 1}):
        print(f"{step + 1:<14}{theirs.losses[step]:10.4f}{ours.losses[step]:12.4f}")
    print(f"{'tokens/s':14}{theirs.tokens_per_second:10.0f}{ours.tokens_per_second:12.0f}")
    if ours.peak_gib:
        print(f"{'peak GiB':14}{theirs.peak_gib:10.2f}{ours.peak_gib:12.2f}")
    gap = max(abs(a - b) / a for a, b in zip(theirs.losses, ours.losses, strict=True))
    if not gap < 0.01:
        raise SystemExit(f"The losses differ by up to {gap:.2%}")
    speed_up = ours.tokens_per_second / theirs.tokens_per_second
    print(f"The losses agree within {gap:.2%}, and a step on {device} is {speed_up:.2f}x as fast")


if __name__ == "__main__":
    main()
