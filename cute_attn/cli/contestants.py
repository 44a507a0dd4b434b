"""The implementations of attention that the commands compare."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import cute_attn

Attention = Callable[..., Tensor]

OURS = "cute_attn"


def _forced(backend: SDPBackend) -> Attention:
    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value, **options)

    return attention


PEERS: dict[str, Attention] = {
    "default": F.scaled_dot_product_attention,
    "cudnn": _forced(SDPBackend.CUDNN_ATTENTION),
    "fa2": _forced(SDPBackend.FLASH_ATTENTION),
    "efficient": _forced(SDPBackend.EFFICIENT_ATTENTION),
}


def lineup(peers: list[str]) -> dict[str, Attention]:
    return {OURS: cute_attn.sdpa} | {name: PEERS[name] for name in peers}
