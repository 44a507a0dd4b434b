"""The ops in plain PyTorch, for CPU tensors. They hold the whole score matrix, and are not fast."""

import math

import torch
from torch import Tensor


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _widened(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In the working dtype, with a K/V head for each query head."""
    dtype, group = working_dtype(query), query.shape[1] // max(key.shape[1], 1)
    key, value = (tensor.to(dtype).repeat_interleave(group, dim=1) for tensor in (key, value))
    return query.to(dtype), key, value


def _scores(query: Tensor, key: Tensor, scale: float, is_causal: bool) -> Tensor:
    scores = query @ key.mT * scale
    if is_causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(hidden, -math.inf)
    return scores


def _probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    shift, rest = lse.split(1, dim=-1)
    return torch.where(rest == -math.inf, 0, (scores - shift - rest).exp())


def forward(
    query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    query, key, value = _widened(query, key, value)
    scores = _scores(query, key, scale, is_causal)
    peak = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)
    shift = torch.where(peak == -math.inf, 0, peak)
    lse = torch.cat([shift, (scores - shift).logsumexp(-1, keepdim=True)], dim=-1)
    return _probabilities(scores, lse) @ value, lse


def backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    is_causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    groups = (key.shape[1], query.shape[1] // max(key.shape[1], 1))
    query, key, value = _widened(query, key, value)
    grad_out = grad_out.to(query.dtype)
    probabilities = _probabilities(_scores(query, key, scale, is_causal), lse)
    delta = (grad_out * out).sum(-1, keepdim=True)
    grad_products = probabilities * (grad_out @ value.mT - delta) * scale
    return (
        grad_products @ key,
        (grad_products.mT @ query).unflatten(1, groups).sum(2),
        (probabilities.mT @ grad_out).unflatten(1, groups).sum(2),
    )
