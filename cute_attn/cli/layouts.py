"""Adapts a workload's inputs to functions that take them packed, batched, paged or sparse."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from cute_attn.cli import masks
from cute_attn.cli.workloads import PAGE_SIZE, Workload

Attention = Callable[..., Tensor]


@dataclass(frozen=True)
class Excused:
    """A contestant that is timed although it has no backward, or fails the check."""

    attention: Attention
    from_backward: bool = False
    from_accuracy: bool = False

    def __call__(self, *tensors: Tensor, **options: Any) -> Tensor:
        return self.attention(*tensors, **options)


def packed(workload: Workload, varlen: Attention) -> Attention:
    lengths = workload.packed_lengths

    @cache
    def offsets(device: torch.device) -> Tensor:
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)

    def attention(*tensors: Tensor, **options: Any) -> Tensor:
        tokens = [x.squeeze(0).transpose(0, 1) for x in tensors]
        starts = offsets(tokens[0].device)
        out = varlen(*tokens, starts, starts, max(lengths), max(lengths), **options)
        return out.transpose(0, 1)[None]

    return attention


def batched(entry: Callable[[Workload], Attention], workload: Workload) -> Attention:
    """Packed sequences of one length are a view of a batch."""
    if workload.layout == "mixed" or workload.step_lengths:
        raise NotImplementedError("takes sequences of one length")
    if workload.dtype == "fp8":
        raise NotImplementedError("takes no FP8 tensors")
    if workload.transform:
        raise NotImplementedError("takes neither softcap nor ALiBi")
    on_batches = entry(workload)

    def attention(*tensors: Tensor, **options: Any) -> Tensor:
        batches = [x.squeeze(0).unflatten(1, (workload.batch, -1)).transpose(0, 1) for x in tensors]
        return on_batches(*batches, **options).transpose(0, 1).flatten(1, 2)[None]

    return attention if workload.packed_lengths else on_batches


def sparse(workload: Workload, sdpa: Attention) -> Attention:
    """The first call makes the mask, and later ones use it."""
    prepared = cache(partial(masks.sparse, workload.mask, workload.mask_sizes))

    def attention(*tensors: Tensor, attn_mask: Tensor, **options: Any) -> Tensor:
        return sdpa(*tensors, prepared(attn_mask.device.type), **options)

    return attention


def paged(kvcache: Attention) -> Attention:
    """The first call deals its keys and values out to shuffled pages, and later ones read those."""
    dealt: list[Tensor] = []

    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if not dealt:
            batch, _, keys, _ = key.shape
            order = torch.randperm(batch * keys // PAGE_SIZE, device=key.device)
            for tensor in (key, value):
                pages = tensor.unflatten(2, (-1, PAGE_SIZE)).transpose(1, 2).flatten(0, 1)
                dealt.append(pages[order])
            dealt.append(torch.full((batch,), keys, dtype=torch.int32, device=key.device))
            dealt.append(order.argsort().view(batch, -1).int())
        return kvcache(query, *dealt[:3], block_table=dealt[3], is_causal=options["is_causal"])

    return attention
