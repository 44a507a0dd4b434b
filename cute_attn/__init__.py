"""Exact attention for PyTorch, forward and backward, in CUDA C++ on CUTLASS/CuTe."""

from cute_attn import flash_attn, integrations
from cute_attn._api.attention import sdpa
from cute_attn._api.kvcache import kvcache_sdpa
from cute_attn._api.merging import merge
from cute_attn._api.packed import varlen_sdpa
from cute_attn._api.paged import paged_sdpa
from cute_attn._api.plans import explain
from cute_attn._errors import UnsupportedError
from cute_attn._patch.patching import install, patch
from cute_attn._sparse.mask import SparseMask

__version__ = "0.1.0"

__all__ = [
    "SparseMask",
    "UnsupportedError",
    "explain",
    "flash_attn",
    "install",
    "integrations",
    "kvcache_sdpa",
    "merge",
    "paged_sdpa",
    "patch",
    "sdpa",
    "varlen_sdpa",
]
