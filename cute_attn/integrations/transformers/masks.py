"""The mask function that transformers calls once a forward, for each kind of layer."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as hf

from cute_attn._torch import is_exporting, is_jit_tracing
from cute_attn.integrations.transformers import lazy_mask
from cute_attn.integrations.transformers.lazy_mask import LazyMask
from cute_attn.integrations.transformers.visibility import (
    Offsets,
    Visibility,
    both,
    offsets_in,
    same_document,
)

Terms = dict[str, Any]


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    *,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **others: Any,
) -> Tensor | None:
    given = others | {"q_offset": q_offset, "kv_offset": kv_offset, "device": device}
    given |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    given |= {"mask_function": mask_function, "attention_mask": attention_mask}
    outline = lazy_mask.outline((batch_size, 1, q_length, kv_length), dtype, device)
    follows = attention_mask is None and batch_size == 1
    if type(outline) is not Tensor or is_exporting() or is_jit_tracing():
        mask: Tensor | None = hf.eager_mask(dtype=dtype, **given)  # These trace no subclass.
        if mask is not None:
            mask.follows_positions = follows  # type: ignore[attr-defined]
        return mask

    may_wait = not hf.is_tracing(outline)
    terms = _terms(mask_function)
    align = _alignment(q_length, kv_length, q_offset, kv_offset, may_wait)
    if terms is None or (terms and align is None):
        seen = hf.sdpa_mask(**given)  # None where the mask would be causal, or hide nothing.
        is_causal = seen is None and others.get("allow_is_causal_skip", True)
        is_static_prefill = is_causal and kv_length > q_length > 1
        visibility = Visibility(
            seen, is_causal, None, "top_left" if is_static_prefill else "bottom_right"
        )
    else:
        padding = hf.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if padding is not None:
            padding = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
            # Under a causal mask from the top left, no query sees the rest of a static cache.
            reach = q_length if align == "top_left" and "is_causal" in terms else kv_length
            padding = None if may_wait and padding[..., :reach].all() else padding
        visibility = _structured(terms, align or "bottom_right", padding, may_wait)

    follows = follows and "documents" not in (terms or {})
    # torch 2.11 cannot carry the result of `_replace` over a graph break.
    lazy = LazyMask.of(Visibility(*visibility[:-1], follows_positions=follows), outline)
    if follows and may_wait and q_length == kv_length > 1:
        # A layer that is compiled by itself could not read the positions, and would need a dense
        # mask. The function that called this one has them, but does not pass them on.
        positions = sys._getframe(1).f_locals.get("position_ids")
        if positions is not None and positions.shape == (1, q_length):
            lazy.by_positions = (offsets_in(positions),)
    return lazy


def _alignment(
    queries: int, keys: int, q_offset: Any, kv_offset: Any, may_wait: bool
) -> str | None:
    """Where the diagonal lies. In a static cache that has begun to fill, it is at neither end."""
    lead = q_offset - kv_offset
    if isinstance(lead, Tensor):
        if not may_wait or queries == 1:
            return None
        lead = int(lead)
    return "bottom_right" if lead == keys - queries else "top_left" if lead == 0 else None


def _terms(function: Any) -> Terms | None:
    """What one of transformers' own mask functions asks for; None for any other function.

    They are nested closures, each named after the function that made it.
    """
    if function is hf.bidirectional_mask_function:
        return {}
    if function is hf.causal_mask_function:
        return {"is_causal": True}
    # torch.compile cannot look into a closure.
    if torch.compiler.is_dynamo_compiling() or getattr(function, "__module__", None) != hf.__name__:
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    bound = {name: cell.cell_contents for name, cell in cells}
    match function.__qualname__.partition(".")[0]:
        case "sliding_window_overlay":
            return {"left": bound["sliding_window"] - 1}
        case "sliding_window_bidirectional_overlay":
            return {"left": bound["sliding_window"], "right": bound["sliding_window"]}
        case "packed_sequence_mask_function":
            return {"documents": bound["packed_sequence_mask"]}
        case "remap_positions_for_packed_sequence":
            # Positions and indices rise together within a sequence, so the terms stay the same.
            return _terms(bound["mask_function"])
        case "and_masks":
            terms: Terms = {}
            for part in bound["mask_functions"]:
                found = _terms(part)
                if found is None or any(name in terms for name in found):
                    return None
                terms |= found
            return terms
    return None


def _structured(terms: Terms, align: str, mask: Tensor | None, may_wait: bool) -> Visibility:
    window = (terms["left"], terms.get("right")) if "left" in terms else None
    offsets = None
    if "documents" in terms and may_wait:
        offsets = Offsets.of(terms["documents"])
    elif "documents" in terms:
        mask = both(mask, same_document(terms["documents"]))
    return Visibility(mask, "is_causal" in terms, window, align, offsets)
