"""Hugging Face transformers: `register()`, then `attn_implementation="cute_attn"`."""

import math
from typing import Any

import torch
from torch import Tensor

import cute_attn
from cute_attn.ops import plain_inference

NAME = "cute_attn"

# Models pass much that attention has no use for. These would change its results.
_REFUSED = {"indices", "block_indices", "head_mask", "cache", "output_attentions"}


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(NAME, attention)
    # A bool mask that holds padding, windows and packing; or None, where `is_causal` says it all.
    AttentionMaskInterface.register(NAME, sdpa_mask)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    position_ids: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, dim), and returns (batch, tokens, heads, dim) and no weights."""
    for name in _REFUSED.intersection(others):
        if others[name] is not None and others[name] is not False:
            raise NotImplementedError(
                f'cute_attn: {name} is not supported; use attn_implementation="eager"'
            )
    batch, _, queries, _ = query.shape
    # A step of `generate` is bound by the host, so its commonest call skips all that follows.
    if (
        queries == 1
        and attention_mask is s_aux is position_bias is cu_seq_lens_q is None
        and (sliding_window, softcap, dropout) == (None, None, 0)
        and (out := plain_inference(query, key, value, False, scaling, True)) is not None
    ):
        return out.transpose(1, 2), None
    keys = key.shape[2]
    options: dict[str, Any] = {
        "dropout_p": dropout,
        "scale": scaling,
        "enable_gqa": True,
        "softcap": softcap,
        "sinks": s_aux,
        "deterministic": deterministic or None,
    }
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options["is_causal"] = bool(causal and queries > 1)
        if sliding_window is not None and keys > sliding_window:
            options["window"] = (sliding_window - 1, sliding_window - 1)  # It counts the token too.
            options["causal_align"] = "top_left" if queries > 1 else "bottom_right"

    mask = attention_mask
    if cu_seq_lens_q is None and batch == 1 and queries == keys > 1:
        cu_seq_lens_q = _offsets_from(position_ids, mask, queries)
    if cu_seq_lens_q is not None:
        cu_seq_lens_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        if mask is None and position_bias is None:
            tokens = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
            longest = _bound(max_length_q, batch * queries), _bound(max_length_k, batch * keys)
            out = cute_attn.varlen_sdpa(
                tokens[0], tokens[1], tokens[2], cu_seq_lens_q, cu_seq_lens_k, *longest, **options
            )
            return out.unflatten(0, (batch, queries)), None
        of_queries = _sequence_of(cu_seq_lens_q, batch, queries)
        mask = _both(mask, of_queries.mT == _sequence_of(cu_seq_lens_k, batch, keys))
    if position_bias is not None:
        mask = _both(mask, position_bias)
    return cute_attn.sdpa(query, key, value, mask, **options).transpose(1, 2).contiguous(), None


def _offsets_from(positions: Tensor | None, mask: Tensor | None, tokens: int) -> Tensor | None:
    """Of the sequences in a flattened batch, which start at position 0; None if there is one.

    This waits for the GPU. A compiled model cannot, and has only what transformers put in the mask.
    """
    if positions is None or positions.shape != (1, tokens) or torch.compiler.is_compiling():
        return None
    starts = positions[0, 1:] == 0
    if mask is not None and mask.dtype == torch.bool:
        starts &= mask[0, 0].expand(tokens, tokens).diagonal()[1:]  # Padding may be numbered 0 too.
    if not starts.any():
        return None
    return torch.cat([starts.new_ones(1), starts, starts.new_ones(1)]).nonzero()[:, 0]


def _bound(longest: Any, tokens: int) -> int:
    """Reading a length that came as a tensor would wait for the GPU."""
    return tokens if longest is None or isinstance(longest, Tensor) else longest


def _sequence_of(offsets: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, 1, 1, length)
    return torch.searchsorted(offsets, tokens, right=True)


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    """One mask that does what two do, each bool or additive."""
    if first is None:
        return second
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -math.inf)
    return first.where(second, -math.inf) if second.dtype == torch.bool else first + second
