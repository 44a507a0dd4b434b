"""The attention function that each layer of a model calls."""

from typing import Any

import torch
from torch import Tensor

import cute_attn
from cute_attn._api.attention import plain_sdpa
from cute_attn._sparse.layout import marked
from cute_attn._torch import is_jit_tracing
from cute_attn.integrations.transformers import keywords, lazy_mask
from cute_attn.integrations.transformers.lazy_mask import LazyMask
from cute_attn.integrations.transformers.models import KNOWS_CAUSALITY
from cute_attn.integrations.transformers.visibility import (
    Offsets,
    Visibility,
    both,
    documents_in,
    offsets_in,
    same_document,
)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    position_ids: Tensor | None = None,
    deterministic: bool | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, dim), and returns (batch, tokens, heads, dim) and no weights.

    `s_aux` has a sink for each head, and `sinks` one for each query: (batch, heads, tokens, 1).
    `indices` lists the keys that each query may see: (batch, tokens, any).
    """
    keywords.check(module, others)
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if attention_mask is None:
        seen = _without_a_mask(module, is_causal, sliding_window, queries, keys)
    else:
        seen = _under(attention_mask, queries, keys)
    # A step of `generate` is bound by the host, so its commonest call skips all that follows.
    if (
        queries == 1
        and (seen.causal_align == "bottom_right" or not seen.is_causal)
        and seen.mask is seen.window is softcap is position_bias is indices is None  # type: ignore[comparison-overlap]
        and s_aux is sinks is cu_seq_lens_q is None
        and dropout == 0
        and not deterministic
        and (out := plain_sdpa(query, key, value, False, scaling, True)) is not None
    ):
        return out.transpose(1, 2), None

    mask, offsets = seen.mask, seen.offsets
    if cu_seq_lens_q is not None:
        of_keys = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        longest_query = _longest(max_length_q, cu_seq_lens_q, batch * queries)
        longest_key = _longest(max_length_k, of_keys, batch * keys)
        offsets = Offsets(cu_seq_lens_q, of_keys, longest_query, longest_key)
    elif (
        seen.follows_positions and position_ids is not None and _may_pack(position_ids, query, key)
    ):
        if isinstance(attention_mask, LazyMask) and attention_mask.by_positions is not None:
            (offsets,) = attention_mask.by_positions
        elif torch.compiler.is_compiling() or is_jit_tracing():
            # A graph has no room for any number of offsets.
            mask = both(mask, same_document(documents_in(position_ids)))
        else:
            offsets = offsets_in(position_ids)
            if isinstance(attention_mask, LazyMask):
                attention_mask.by_positions = (offsets,)
    if indices is not None:
        mask = both(mask, _selected(indices, batch, queries, keys))

    options: dict[str, Any] = {
        "dropout_p": dropout,
        "is_causal": seen.is_causal,
        "scale": scaling,
        "enable_gqa": True,
        "causal_align": seen.causal_align,
        "window": seen.window,
        "softcap": softcap,
        "sinks": s_aux,
        "deterministic": deterministic or None,
    }
    if offsets is not None and mask is None and position_bias is None and sinks is None:
        tokens = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
        options["causal_align"] = "bottom_right"
        out = cute_attn.varlen_sdpa(tokens[0], tokens[1], tokens[2], *offsets, **options)
        return out.unflatten(0, (batch, queries)), None
    if offsets is not None:
        mask = both(mask, offsets.as_mask(batch, queries, keys))
    if mask is not None and mask.dtype != torch.bool:
        mask = _addable(mask, query)
    if position_bias is not None:
        options["bias"] = _addable(position_bias, query)
    if sinks is None:
        out = cute_attn.sdpa(query, key, value, mask, **options)
    else:
        out, lse = cute_attn.sdpa(query, key, value, mask, return_lse=True, **options)
        out = _with_sinks(out, lse, sinks)
    return out.transpose(1, 2).contiguous(), None


def _addable(term: Tensor, query: Tensor) -> Tensor:
    """Eager attention adds a mask or a bias of any type."""
    return term if term.dtype in (torch.float32, query.dtype) else term.float()


def _without_a_mask(
    module: Any, is_causal: bool | None, window: Any, queries: int, keys: int
) -> Visibility:
    """A layer that is called with no mask says by itself what it sees, as under "sdpa"."""
    if is_causal is None:
        is_causal = getattr(module, KNOWS_CAUSALITY, True) and getattr(module, "is_causal", True)
    if window is None or hasattr(module, KNOWS_CAUSALITY):
        reach = None  # In transformers' own models a window applies only through the mask.
    else:
        reach = window if isinstance(window, tuple) else (window - 1, window - 1)
    align = "top_left" if queries > 1 else "bottom_right"
    return Visibility(None, bool(is_causal), reach, align, follows_positions=True)


def _under(mask: Tensor, queries: int, keys: int) -> Visibility:
    if not isinstance(mask, LazyMask):
        return Visibility(mask, follows_positions=getattr(mask, "follows_positions", False))
    seen = mask.visibility
    # Eager attention gets None for a mask that hides nothing, so some models misshape that one.
    hides_nothing = seen.mask is None and not (seen.is_causal or seen.window or seen.offsets)
    fits = hides_nothing or mask.outline.shape[2:] == (queries, keys)
    if fits and not lazy_mask.was_written(mask):
        return seen
    return Visibility(lazy_mask.dense(mask), follows_positions=seen.follows_positions)


def _may_pack(positions: Tensor, query: Tensor, key: Tensor) -> bool:
    tokens = query.shape[2]
    return query.shape[0] == 1 and key.shape[2] == tokens > 1 and positions.shape == (1, tokens)


def _longest(given: Any, offsets: Tensor, tokens: int) -> Any:
    if given is not None:
        return given
    return tokens if torch.compiler.is_compiling() else offsets.diff().max()


def _selected(indices: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    if indices.is_floating_point() or indices.shape[:-1] != (batch, queries):
        raise keywords.refuse(f"indices of {indices.dtype} and shape {tuple(indices.shape)}")
    return marked(indices, keys)[:, None]


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink is a further part of the softmax, whose output is 0."""
    if sinks.shape != (*lse.shape, 1):
        raise keywords.refuse(f"sinks of shape {tuple(sinks.shape)}")
    return cute_attn.merge([out, torch.zeros_like(out)], [lse, sinks[..., 0].to(lse.dtype)])[0]
