"""Continuous batching: `generate_batch`, and the manager behind it.

transformers keeps the pages, and gathers each step's keys from them into packed sequences.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from cute_attn._api.options import Options
from cute_attn._call import CacheOptions
from cute_attn.flash_attn._caches import varlen_over_cache
from cute_attn.integrations.transformers import keywords, layer
from cute_attn.integrations.transformers.models import NAME, NAME_FOR_BATCHING

_OF_THE_MANAGER = {
    "block_table",
    "logits_indices",
    "logits_processor_args",
    "max_length_k",
    "max_seqlen_k",
    "position_ids",
    "sliding_window",
}


@functools.cache
def watch() -> None:
    from transformers import ContinuousBatchingManager

    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    create: Any = getattr(ContinuousBatchingManager, "_create_batch_processor", None)

    # The manager would switch to FlashAttention, or refuse a name that it does not know.
    @functools.wraps(switch)
    def switching(manager: Any, model: Any, *arguments: Any, **others: Any) -> None:
        name = model.config._attn_implementation
        if name == NAME:
            model.set_attn_implementation(NAME_FOR_BATCHING)
            manager._original_attn_impl = name
        elif name != NAME_FOR_BATCHING:
            switch(manager, model, *arguments, **others)

    # Older versions clear their inputs on this stream, and fill them on another without waiting.
    # On a busy card the clearing comes last, and the tokens are wrong.
    @functools.wraps(create)
    def creating(manager: Any) -> Any:
        processor, model = create(manager), manager.model
        if model.config._attn_implementation == NAME_FOR_BATCHING and model.device.type == "cuda":
            torch.cuda.current_stream(model.device).synchronize()
        return processor

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switching
    if create:
        ContinuousBatchingManager._create_batch_processor = creating


def _layer_type(module: Any) -> str:
    """As the paged cache decides it."""
    if types := getattr(module.config, "layer_types", None):
        return str(types[module.layer_idx])
    return (
        "sliding_attention" if getattr(module.config, "sliding_window", None) else "full_attention"
    )


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    if "write_index" in given and attention_mask is None:
        return _step(module, query, key, value, **given)[None], None
    if "write_index" in given or attention_mask is None:
        raise keywords.refuse("this forward of a model that is batching continuously")
    # Newer versions find out the cache's shapes by a plain forward, for which they build a mask.
    return layer.attention(module, query, key, value, attention_mask, **given)


def _step(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Any,
    read_index: Any,
    write_index: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    max_length_q: int | None = None,
    max_seqlen_q: int | None = None,
    cache: Any = None,
    **others: Any,
) -> Tensor:
    """Takes (1, heads, tokens, dim), and returns (tokens, heads, dim)."""
    if is_causal is False:
        raise keywords.refuse("continuous batching without the causal mask")
    keywords.check(module, {name: x for name, x in others.items() if name not in _OF_THE_MANAGER})
    layer_type = _layer_type(module)
    # In newer versions the layer has updated the cache, and picked its offsets.
    if max_length_q is None:
        key, value = cache.update(key, value, module.layer_idx, read_index, write_index)
        offsets = cu_seq_lens_k[layer_type] if isinstance(cu_seq_lens_k, dict) else cu_seq_lens_k
    else:
        key, value, offsets = key[0].transpose(0, 1), value[0].transpose(0, 1), cu_seq_lens_k
    window = (module.config.sliding_window - 1, 0) if layer_type == "sliding_attention" else None
    options = Options(dropout, True, scaling, window=window, softcap=softcap, sinks=s_aux)
    # Unlike varlen_sdpa, this packs a group's heads and splits the keys, as decoding needs.
    out: Tensor = varlen_over_cache(
        query[0].transpose(0, 1), key, value, cu_seq_lens_q, offsets, max_length_q or max_seqlen_q,
        None, None, CacheOptions(), options, None,
    )  # fmt: skip
    return out
