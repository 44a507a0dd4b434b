"""Hugging Face transformers: `register()`, then `attn_implementation="cute_attn"`."""

import torch

from cute_attn.integrations.transformers import batching, keywords, models
from cute_attn.integrations.transformers.layer import attention
from cute_attn.integrations.transformers.models import NAME

__all__ = ["NAME", "attention", "register"]


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

    from cute_attn.integrations.transformers import masks

    for name in (NAME, models.NAME_FOR_OFFSETS):
        AttentionInterface.register(name, attention)
        AttentionMaskInterface.register(name, masks.make_mask)
    AttentionInterface.register(models.NAME_FOR_BATCHING, batching.attention)
    if hasattr(masking_utils, "PagedAttentionCache"):  # Older versions would mask each step.
        AttentionMaskInterface.register(models.NAME_FOR_BATCHING, masks.make_mask)
    torch.compiler.assume_constant_result(keywords.could_matter)
    models.watch()
    batching.watch()
