"""A transformer critic with WGAN's gradient penalty, beside torch's math back end.

The penalty is on the critic's gradient, so training takes a backward through a backward.
"""

import torch
import torch.nn.functional as F
from beside_math import DEVICE, Attention, compare, feed_forward
from torch import Tensor, nn

BATCH, TOKENS, WIDTH, HEADS, LAYERS = (
    (8, 2048, 512, 4, 4) if DEVICE == "cuda" else (2, 32, 32, 2, 2)
)
CHANNELS = 16


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(CHANNELS, WIDTH), nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleList(
            layer for _ in range(LAYERS) for layer in (Attention(WIDTH, HEADS), feed_forward(WIDTH))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for layer in self.layers:
            x = x + layer(F.layer_norm(x, (WIDTH,)))
        scores: Tensor = self.head(x).float().mean((1, 2))
        return scores


def loss_of(critic: nn.Module) -> Tensor:
    real, fake = torch.randn(2, BATCH, TOKENS, CHANNELS, device=DEVICE)
    real = real + 0.5
    between = real.lerp(fake, torch.rand(BATCH, 1, 1, device=DEVICE)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    loss: Tensor = critic(fake).mean() - critic(real).mean() + 10 * penalty
    return loss


if __name__ == "__main__":
    torch.manual_seed(0)
    compare(Critic(), loss_of)
