"""Replaces a model's `scaled_dot_product_attention` by `cute_attn.sdpa`, and checks it in fp16."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cute_attn


class Model(nn.Module):
    def forward(self, Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(Q, K, V)


class ModelNew(nn.Module):
    def forward(self, Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
        out: Tensor = cute_attn.sdpa(Q, K, V)
        return out


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, shape = ("cuda", (32, 32, 512, 128)) if on_gpu else ("cpu", (2, 4, 128, 64))
    torch.manual_seed(0)
    # Normal inputs: on uniform ones, the plain mean of V would pass for attention.
    inputs = [torch.randn(shape, dtype=torch.float16, device=device) for _ in range(3)]
    expected, found = Model()(*inputs), ModelNew()(*inputs)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    difference = (found - expected).abs().max()
    print(f"ModelNew matches Model at {shape} on {device}: largest difference {difference:.1e}")


if __name__ == "__main__":
    main()
