"""A few steps of MeanFlow on a small diffusion transformer, beside torch's math back end.

The model learns the mean velocity u(z, r, t) between two times. Its target is v - (t - r) du/dt,
and that derivative is a JVP through the whole model.
"""

import torch
import torch.nn.functional as F
from beside_math import DEVICE, Attention, compare, feed_forward
from torch import Tensor, nn

BATCH, TOKENS, WIDTH, HEADS, LAYERS = (
    (2, 4096, 384, 6, 3) if DEVICE == "cuda" else (2, 32, 32, 2, 2)
)
CHANNELS = 16


class Block(nn.Module):
    """The times shift and scale each normalised input."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([Attention(WIDTH, HEADS), feed_forward(WIDTH)])
        self.modulation = nn.Linear(WIDTH, 4 * WIDTH)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        modulations = self.modulation(times).unflatten(-1, (2, 2, WIDTH)).movedim((2, 3), (0, 1))
        for layer, (shift, scale) in zip(self.layers, modulations, strict=True):
            x = x + layer(F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift)
        return x


class Dit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(CHANNELS, WIDTH), nn.Linear(WIDTH, CHANNELS)
        self.positions = nn.Parameter(0.5 * torch.randn(TOKENS, WIDTH))
        self.times = nn.Sequential(nn.Linear(2, WIDTH), nn.SiLU())
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        x, times = self.embed(z) + self.positions, self.times(torch.cat([t, t - r], dim=-1))
        for block in self.blocks:
            x = block(x, times)
        velocity: Tensor = self.head(F.layer_norm(x, (WIDTH,)))
        return velocity


def loss_of(model: nn.Module) -> Tensor:
    data = torch.randn(BATCH, 1, CHANNELS, device=DEVICE).expand(-1, TOKENS, -1)
    velocity = torch.randn(data.shape, device=DEVICE) - data
    r, t = torch.rand(2, BATCH, 1, 1, device=DEVICE).aminmax(dim=0)
    direction = velocity, torch.zeros_like(r), torch.ones_like(t)
    u, du_dt = torch.func.jvp(model, (data + t * velocity, r, t), direction)[:2]
    return F.mse_loss(u.float(), (velocity - (t - r) * du_dt).detach())


if __name__ == "__main__":
    torch.manual_seed(0)
    compare(Dit(), loss_of)
