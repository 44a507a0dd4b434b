"""A few steps of MeanFlow on a small diffusion transformer, beside torch's math back end.

The model learns the mean velocity u(z, r, t) between two times. Its target is v - (t - r) du/dt,
and that derivative is a JVP through the whole model.
"""

import torch
import torch.nn.functional as F
from beside_math import DEVICE, compare
from dit import CHANNELS, Dit
from torch import Tensor, nn

BATCH, TOKENS, WIDTH, HEADS, LAYERS = (
    (2, 4096, 384, 6, 3) if DEVICE == "cuda" else (2, 32, 32, 2, 2)
)


def loss_of(model: nn.Module) -> Tensor:
    data = torch.randn(BATCH, 1, CHANNELS, device=DEVICE).expand(-1, TOKENS, -1)
    velocity = torch.randn(data.shape, device=DEVICE) - data
    r, t = torch.rand(2, BATCH, 1, 1, device=DEVICE).aminmax(dim=0)
    direction = velocity, torch.zeros_like(r), torch.ones_like(t)
    u, du_dt = torch.func.jvp(model, (data + t * velocity, r, t), direction)[:2]
    return F.mse_loss(u.float(), (velocity - (t - r) * du_dt).detach())


if __name__ == "__main__":
    torch.manual_seed(0)
    compare(Dit(TOKENS, WIDTH, HEADS, LAYERS), loss_of)
