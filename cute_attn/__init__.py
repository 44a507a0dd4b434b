"""Exact attention for PyTorch, forward and backward, in CUDA C++ on CUTLASS/CuTe."""

from cute_attn.attention import sdpa
from cute_attn.kvcache import kvcache_sdpa
from cute_attn.merging import merge
from cute_attn.packed import varlen_sdpa
from cute_attn.plans import explain

__all__ = ["explain", "kvcache_sdpa", "merge", "sdpa", "varlen_sdpa"]
