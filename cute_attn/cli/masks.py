"""The masks of the listed workloads, as rules over (batch entry, query, key).

A name such as `padding:-10000` stands for the additive mask of 0 and that fill; `min` is finfo.min.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]


def _padding(batch: int, length: int, device: str) -> Rule:
    lengths = torch.linspace(length / 4, length, batch, device=device).long()
    return lambda b, i, j: j < lengths[b]


def _causal_padding(batch: int, length: int, device: str) -> Rule:
    padding = _padding(batch, length, device)
    return lambda b, i, j: padding(b, i, j) & (j <= i)


def _documents(batch: int, length: int, device: str) -> Rule:
    cuts = 37 + length // 16 * torch.tensor([1, 3, 4, 8, 9, 11, 14], device=device)
    document = torch.bucketize(torch.arange(length, device=device), cuts, right=True)
    return lambda b, i, j: (document[i] == document[j]) & (j <= i)


def _window(batch: int, length: int, device: str) -> Rule:
    return lambda b, i, j: (j <= i) & (i - j < 1024)


RULES = {
    "padding": _padding,
    "causal_padding": _causal_padding,
    "documents": _documents,
    "window": _window,
}


def rule_name(name: str) -> str:
    return name.partition(":")[0]


def dense(
    name: str, batch: int, length: int, device: str, dtype: torch.dtype = torch.float32
) -> Tensor:
    """As users pass it: (batch, 1, queries or 1, keys), with no stride of 0."""
    entries, positions = (torch.arange(size, device=device) for size in (batch, length))
    rule = RULES[rule_name(name)](batch, length, device)
    mask = rule(entries[:, None, None, None], positions[:, None], positions)
    if fill := name.partition(":")[2]:
        filling = torch.finfo(dtype).min if fill == "min" else float(fill)
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, filling)
    return mask.expand(batch, 1, -1, -1).contiguous()


@cache
def visible_share(name: str, batch: int, length: int) -> float:
    mask = dense(rule_name(name), batch, length, "cpu")
    return int(mask.count_nonzero()) / mask.numel()
