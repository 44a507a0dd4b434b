"""Exact attention for PyTorch, forward and backward, in CUDA C++ on CUTLASS/CuTe."""

from cute_attn.attention import sdpa

__all__ = ["sdpa"]
