"""Replaces a model's `scaled_dot_product_attention` by `cute_attn.sdpa`, checks it and times it.

On a GPU the shape is that of KernelBench's level 1 problem 97.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.benchmark import Timer

import cute_attn

TOLERANCES = {torch.float16: 2e-3, torch.float32: 1e-4}  # The second is the problem's own.


class Model(nn.Module):
    def forward(self, Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(Q, K, V)


class ModelNew(nn.Module):
    def forward(self, Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
        out: Tensor = cute_attn.sdpa(Q, K, V)
        return out


def milliseconds(model: nn.Module, inputs: list[Tensor]) -> float:
    return Timer("model(*inputs)", globals={"model": model, "inputs": inputs}).timeit(10).mean * 1e3


def compare(dtype: torch.dtype) -> None:
    on_gpu = torch.cuda.is_available()
    device, shape = ("cuda", (32, 32, 512, 1024)) if on_gpu else ("cpu", (1, 2, 64, 1024))
    torch.manual_seed(0)
    # Uniform inputs alone prove little: the plain mean of V nearly passes for attention on them.
    for draw in (torch.rand, torch.randn):
        inputs = [draw(shape, dtype=dtype, device=device) for _ in range(3)]
        difference = ModelNew()(*inputs).sub_(Model()(*inputs)).abs_().max().item()
        if not difference <= TOLERANCES[dtype]:
            raise SystemExit(f"On {draw.__name__} inputs, ModelNew is off by {difference:.1e}")
    before, after = (milliseconds(model, inputs) for model in (Model(), ModelNew()))
    print(
        f"ModelNew matches Model at {shape} in {dtype} on {device}: "
        f"{before:.2f} ms -> {after:.2f} ms, {before / after:.1f}x"
    )


if __name__ == "__main__":
    for dtype in TOLERANCES:
        compare(dtype)
