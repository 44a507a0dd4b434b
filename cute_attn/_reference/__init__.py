"""The ops in PyTorch, for CPU tensors. They hold the whole score matrix, and are not fast."""
