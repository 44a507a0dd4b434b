"""flash-attn 2's functions, by their arguments: changing the import is enough.

Tensors are (batch, rows, heads, dim), causal masks end at the bottom right, and -1 leaves a side of
the window open.
"""

from cute_attn.flash_attn import bert_padding
from cute_attn.flash_attn._attention import flash_attn_func, flash_attn_varlen_func
from cute_attn.flash_attn._caches import flash_attn_with_kvcache
from cute_attn.flash_attn._stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
