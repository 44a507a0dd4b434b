"""Checks the tensors and numbers that a caller passes, other than by shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from cute_attn import _torch
from cute_attn._errors import UnsupportedError, UnsupportedValueError

_NUMBERS = (float, int, torch.SymFloat, torch.SymInt)
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def require_tensor(name: str, tensor: Any, query: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"cute_attn: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor is not query and tensor.device != query.device:
        raise ValueError(f"cute_attn: {name} is on {tensor.device}, but query on {query.device}")
    if tensor.is_nested:
        raise UnsupportedError(
            f"cute_attn: {name} is a nested tensor, which this call does not take"
        )


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def autocast_dtype(query: Tensor) -> torch.dtype | None:
    device_type = "cuda" if query.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def checked_operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three after autocast. Raises unless their devices and dtypes go together."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, tensor, query)
    if not (query.is_cuda or query.is_cpu or query.is_meta):
        raise UnsupportedValueError(
            f"cute_attn: query is on {query.device}; CUDA and CPU are accepted"
        )
    if (dtype := autocast_dtype(query)) is not None:
        query, key, value = (autocast(tensor, dtype) for tensor in (query, key, value))
    dtype = query.dtype
    if dtype not in DTYPES or key.dtype != dtype or value.dtype != dtype:
        raise TypeError(
            "cute_attn: the dtypes must be the same floating type, but are: "
            f"query {dtype}, key {key.dtype}, value {value.dtype}"
        )
    return query, key, value


def refuse_gradients(what: str, given: dict[str, Any]) -> None:
    if name := needing_gradient(given):
        raise UnsupportedError(
            f"cute_attn: {what} has no gradient, but {name} requires one; "
            "call it under torch.no_grad()"
        )
    refuse_tangents(what, *given.values())


def has_tangents(*given: Any) -> bool:
    return _torch.is_in_forward_ad() and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in given
    )


def refuse_tangents(what: str, *given: Any) -> None:
    if has_tangents(*given):
        raise UnsupportedError(f"cute_attn: {what} does not support forward-mode AD")


def needing_gradient(given: dict[str, Any]) -> str | None:
    if torch.is_grad_enabled():
        for name, tensor in given.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return name
    return None


def indices(name: str, tensor: Tensor, query: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Lengths, offsets or pages, in int32. None in `shape` stands for any size."""
    require_tensor(name, tensor, query)
    if tensor.dtype == torch.int64:
        tensor = tensor.clamp(-1, 2**31 - 1).int()
    if tensor.dtype != torch.int32:
        raise TypeError(f"cute_attn: {name} is {tensor.dtype}; int32 and int64 are accepted")
    pairs = zip(shape, tensor.shape, strict=False)
    if tensor.dim() != len(shape) or any(a is not None and a != b for a, b in pairs):
        wanted = str(tuple(shape)).replace("None", "any")
        raise ValueError(f"cute_attn: {name} has shape {tuple(tensor.shape)}; it takes {wanted}")
    return tensor.contiguous()


def offsets(name: str, tensor: Tensor, query: Tensor) -> Tensor:
    tensor = indices(name, tensor, query, (None,))
    if tensor.shape[0] == 0:
        raise ValueError(f"cute_attn: {name} is empty; it takes (sequences + 1,)")
    return tensor


def integer(name: str, number: Any) -> Any:
    """From an int, a NumPy integer or a tensor of one. Reading a CUDA tensor waits for the GPU."""
    if isinstance(number, int | torch.SymInt):
        return number
    if isinstance(number, Tensor | np.ndarray | np.generic):
        tensor = torch.as_tensor(number)
        if tensor.numel() == 1 and not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.long().item()
    raise TypeError(f"cute_attn: {name} must be an int, not {type(number).__name__}")


def longest(name: str, number: Any, tokens: Tensor, may_be_loose: bool = True) -> int:
    """A bound on the lengths of the sequences in `tokens`. A loose one needs no wait."""
    if may_be_loose and isinstance(number, Tensor) and number.is_cuda and number.numel() == 1:
        return tokens.shape[0]
    bound: int = integer(name, number)
    if torch.compiler.is_compiling():
        # A number from `.item()` is known only when the graph runs.
        _torch.check_at_run_time(bound >= 0)
    elif bound < 0:
        raise ValueError(f"cute_attn: {name} is {bound}; 0 or more is accepted")
    return bound


def real(name: str, number: Any) -> float:
    """From any kind of number, or a tensor of one."""
    if isinstance(number, _NUMBERS):
        return number  # type: ignore[return-value]
    if isinstance(number, Tensor):
        if number.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(f"cute_attn: {name} gets no gradient; detach it")
        refuse_tangents(name, number)
    elif not hasattr(number, "__float__"):
        raise TypeError(f"cute_attn: {name} must be a number, not {type(number).__name__}")
    return float(number)
