"""Exact attention for PyTorch, forward and backward, in CUDA C++ on CUTLASS/CuTe."""

from cute_attn import flash_attn, integrations
from cute_attn.attention import sdpa
from cute_attn.errors import UnsupportedError
from cute_attn.kvcache import kvcache_sdpa
from cute_attn.merging import merge
from cute_attn.packed import varlen_sdpa
from cute_attn.patching import install, patch
from cute_attn.plans import explain

__version__ = "0.1.0"

__all__ = [
    "UnsupportedError",
    "explain",
    "flash_attn",
    "install",
    "integrations",
    "kvcache_sdpa",
    "merge",
    "patch",
    "sdpa",
    "varlen_sdpa",
]
