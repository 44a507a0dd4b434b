"""Times a diffusion transformer with random weights, on torch's SDPA and under `patch()`.

On a GPU it has the width, the heads and the tokens of a small video model.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from beside_math import DEVICE, Attention, feed_forward
from torch import Tensor, nn

import cute_attn
from cute_attn import accuracy
from cute_attn.cli.timing import sustained_race

CHANNELS = 16
TOLERANCE = 2e-2  # Of the relative difference between two results in bfloat16.


class Block(nn.Module):
    """The times shift and scale each normalised input."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([Attention(width, heads), feed_forward(width)])
        self.modulation = nn.Linear(width, 4 * width)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        modulations = self.modulation(times).unflatten(-1, (2, 2, -1)).movedim((2, 3), (0, 1))
        for layer, (shift, scale) in zip(self.layers, modulations, strict=True):
            x = x + layer(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return x


class Dit(nn.Module):
    """Predicts the mean velocity of z between the times r and t."""

    def __init__(self, tokens: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(CHANNELS, width), nn.Linear(width, CHANNELS)
        self.positions = nn.Parameter(0.5 * torch.randn(tokens, width))
        self.times = nn.Sequential(nn.Linear(2, width), nn.SiLU())
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        x, times = self.embed(z) + self.positions, self.times(torch.cat([t, t - r], dim=-1))
        for block in self.blocks:
            x = block(x, times)
        velocity: Tensor = self.head(F.layer_norm(x, x.shape[-1:]))
        return velocity


ATTENTIONS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "torch": nullcontext,
    "cute_attn": cute_attn.patch,
    "8bit": partial(cute_attn.patch, precision="8bit"),
}


def compare(title: str, step: Callable[[], Tensor], names: list[str]) -> None:
    def under(name: str) -> Tensor:
        with ATTENTIONS[name]():
            return step()

    errors = {name: accuracy.relative_error(under(name), under("torch")) for name in names}
    if not all(error <= TOLERANCE for error in errors.values()):
        raise SystemExit(f"The results differ: {errors}")
    times = sustained_race({name: partial(under, name) for name in names}, DEVICE)
    for name, time in times.items():
        print(
            f"{title:10}{name:10}{time / 1e3:7.1f} ms  {times['torch'] / time:.2f}x"
            f"  differs by {errors[name]:.2%}"
        )


def main() -> None:
    torch.manual_seed(0)
    tokens, *sizes = (32760, 1536, 12, 4) if DEVICE == "cuda" else (32, 32, 2, 1)
    with torch.device(DEVICE):
        model = Dit(tokens, *sizes).bfloat16()
        z = torch.randn(1, tokens, CHANNELS).bfloat16()
        r, t = torch.rand(2, 1, 1, 1).bfloat16().aminmax(dim=0)

    def gradient() -> Tensor:
        grads = torch.autograd.grad(F.mse_loss(model(z, r, t), z), [*model.parameters()])
        return grads[0]

    with torch.no_grad():
        compare("denoising", partial(model, z, r, t), ["torch", "cute_attn", "8bit"])
    compare("training", gradient, ["torch", "cute_attn"])
    print(f"The results agree on {DEVICE}.")


if __name__ == "__main__":
    main()
