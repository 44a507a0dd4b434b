"""The implementations of attention that the commands compare."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import cute_attn
from cute_attn._torch import aot_config
from cute_attn.cli import flash_peers, layouts, masks, steps
from cute_attn.cli.layouts import Attention, Excused
from cute_attn.cli.workloads import Workload

Entry = Callable[[Workload], Attention]  # Does, outside the timing, what a peer may do in advance.

OURS = "cute_attn"
_MOST_SCORES = 1 << 31


def _with_dense_mask(attention: Attention) -> Entry:
    def entry(workload: Workload) -> Attention:
        if workload.mask in masks.BLOCK_SIZES or (workload.hides_scores and workload.has_bias):
            raise NotImplementedError("would need a float mask of all scores")
        return attention

    return entry


def _forced(backend: SDPBackend) -> Entry:
    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value, **options)

    return _with_dense_mask(attention)


def _math(workload: Workload) -> Attention:
    if workload.layout != "derivatives":
        raise NotImplementedError("runs where torch's fused kernels have no derivative only")
    # In float32 it is as rough as the baseline, and may miss the rule by the order of its sums.
    return Excused(_forced(SDPBackend.MATH)(workload), from_accuracy=True)


def _flex(workload: Workload) -> Attention:
    """Compiled, and given the mask as a rule."""
    if not workload.hides_scores or workload.has_bias:
        raise NotImplementedError("runs on the masks that are rules only")
    from torch.nn.attention.flex_attention import flex_attention

    blocks = masks.for_flex(workload.mask, workload.mask_sizes, "cuda")
    aot_config.donated_buffer = False  # The backward is timed on a kept graph.
    torch.compiler.reset()  # After eight shapes, torch would run it uncompiled.
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda query, key, value, **options: compiled(query, key, value, block_mask=blocks)


def _unfused(workload: Workload, scales_scores: bool = False) -> Attention:
    """Two matmuls and a softmax. Unless the scores get a pass for it, the first applies the scale.

    Its backward then scales dQ and dK, which takes longer than that pass if keys are few.
    """
    if workload.mask or workload.dropout:
        raise NotImplementedError("runs without masks and dropout only")
    if workload.batch * workload.heads * workload.seq_q * workload.seq_k > _MOST_SCORES:
        raise NotImplementedError("the score matrix is too large")
    shape, dtype = (workload.seq_q, workload.seq_k), workload.torch_dtype
    hidden = torch.full(shape, -torch.inf, dtype=dtype, device="cuda").triu(1)
    group, scale = workload.heads // workload.kv_heads, workload.dim**-0.5
    alpha = 1 if scales_scores else scale

    def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if group > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        pair = query.flatten(0, 1), key.flatten(0, 1).mT
        scores = torch.baddbmm(hidden, *pair, beta=int(workload.causal), alpha=alpha)
        if scales_scores:
            scores = scores * scale
        return torch.matmul(scores.softmax(-1).unflatten(0, query.shape[:2]), value)

    return attention


def _ours(workload: Workload, **options: Any) -> Attention:
    if workload.step_lengths:
        return steps.paged(workload, partial(cute_attn.paged_sdpa, **options))
    if workload.packed_lengths:
        return layouts.packed(workload, partial(cute_attn.varlen_sdpa, **options))
    if workload.layout == "paged":
        return layouts.paged(partial(cute_attn.kvcache_sdpa, **options))
    if workload.layout == "sparse":
        return layouts.sparse(workload, partial(cute_attn.sdpa, **options))
    if workload.layout == "8bit":
        return partial(cute_attn.sdpa, precision="8bit", **options)
    return partial(cute_attn.sdpa, **options)


def _varlen(workload: Workload) -> Attention:
    if not workload.packed_lengths:
        raise NotImplementedError("runs on packed sequences only")
    from torch.nn.attention.varlen import varlen_attn

    def attention(*arguments: Any, is_causal: bool, **options: Any) -> Any:
        return varlen_attn(*arguments, window_size=(-1, 0 if is_causal else -1), **options)

    return layouts.packed(workload, attention)


def _sdpa(workload: Workload) -> Attention:
    """Our own, for what packing and paging cost, and what a sparse mask or 8 bits save."""
    if workload.layout in ("", "derivatives"):
        raise NotImplementedError("runs beside packed, paged, sparse and 8bit workloads only")
    return cute_attn.sdpa


def _bare(workload: Workload) -> Attention:
    """Our own without the workload's softcap or ALiBi, for what that costs."""
    if not workload.transform:
        raise NotImplementedError("runs beside softcap and ALiBi only")
    without: dict[str, Any] = {"softcap": None, "alibi_slopes": None}
    return Excused(
        lambda *tensors, **options: cute_attn.sdpa(*tensors, **options | without),
        from_accuracy=True,
    )


_ON_BATCHES: dict[str, Entry] = {
    "default": _with_dense_mask(F.scaled_dot_product_attention),
    "cudnn": _forced(SDPBackend.CUDNN_ATTENTION),
    "fa2": _forced(SDPBackend.FLASH_ATTENTION),
    "efficient": _forced(SDPBackend.EFFICIENT_ATTENTION),
    "math": _math,
    "flex": _flex,
    "unfused": _unfused,
    "scaled": partial(_unfused, scales_scores=True),
    "sdpa": _sdpa,
}
PEERS: dict[str, Entry] = {
    name: partial(layouts.batched, entry) for name, entry in _ON_BATCHES.items()
} | {
    "varlen": _varlen,
    "fa3": flash_peers.fa3,
    "fa4": flash_peers.fa4,
    "bare": _bare,
    "invariant": partial(_ours, batch_invariant=True),
}


def lineup(peers: list[str], kernel: str = "auto") -> dict[str, Entry]:
    return {OURS: partial(_ours, kernel=kernel)} | {name: PEERS[name] for name in peers}
