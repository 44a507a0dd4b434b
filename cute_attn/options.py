"""Checks each argument other than by shape, and brings it to the form that the ops take."""

import math
import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from cute_attn import seeds
from cute_attn.call import OPEN, Call, working_dtype
from cute_attn.errors import UnsupportedError, UnsupportedValueError
from cute_attn.registration import refuse_tangents
from cute_attn.shapes import Folding, broadcasts_to

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LARGEST_FLOAT = torch.finfo(torch.float32).max  # The kernels hold numbers in this type.
_FAMILIES = {"auto": 0, "sm80": 80, "sm90": 90}


def _require_tensor(name: str, tensor: Any, query: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"cute_attn: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != query.device:
        raise ValueError(f"cute_attn: {name} is on {tensor.device}, but query on {query.device}")
    if tensor.is_nested:
        raise UnsupportedError(
            f"cute_attn: {name} is a nested tensor, which this call does not take"
        )


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def checked_operands(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The four after autocast. Raises unless their devices and dtypes go together."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _require_tensor(name, tensor, query)
    if not (query.is_cuda or query.is_cpu or query.is_meta):
        raise UnsupportedValueError(
            f"cute_attn: query is on {query.device}; CUDA and CPU are accepted"
        )
    if mask is not None:
        _require_tensor("attn_mask", mask, query)

    device_type = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        query, key, value = (_autocast(tensor, dtype) for tensor in (query, key, value))
        mask = None if mask is None else _autocast(mask, dtype)
    dtype = query.dtype
    if dtype not in _DTYPES or key.dtype != dtype or value.dtype != dtype:
        raise TypeError(
            "cute_attn: the dtypes must be the same floating type, but are: "
            f"query {dtype}, key {key.dtype}, value {value.dtype}"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        raise TypeError(
            f"cute_attn: attn_mask is {mask.dtype}; bool, float32 and query's {dtype} are accepted"
        )
    return query, key, value, mask


def checked_for_cache(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, key: Tensor | None, value: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The three that are no cache. Under autocast they take the cache's dtype, which stays."""
    given = {"query": query, "key_cache": key_cache, "value_cache": value_cache}
    if key is not None and value is not None:
        given |= {"key": key, "value": value}
    for name, tensor in given.items():
        _require_tensor(name, tensor, query)
    dtype = key_cache.dtype
    if torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu"):
        given = {name: x if "cache" in name else _autocast(x, dtype) for name, x in given.items()}
    if dtype not in _DTYPES or any(tensor.dtype != dtype for tensor in given.values()):
        listed = ", ".join(f"{name} {tensor.dtype}" for name, tensor in given.items())
        raise TypeError(f"cute_attn: the dtypes must be the same floating type, but are: {listed}")
    return given["query"], given.get("key"), given.get("value")


def indices(name: str, tensor: Tensor, query: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Lengths, offsets or pages, in int32. None in `shape` stands for any size."""
    _require_tensor(name, tensor, query)
    if tensor.dtype == torch.int64:
        tensor = tensor.clamp(-1, 2**31 - 1).int()
    if tensor.dtype != torch.int32:
        raise TypeError(f"cute_attn: {name} is {tensor.dtype}; int32 and int64 are accepted")
    pairs = zip(shape, tensor.shape, strict=False)
    if tensor.dim() != len(shape) or any(a is not None and a != b for a, b in pairs):
        wanted = str(tuple(shape)).replace("None", "any")
        raise ValueError(f"cute_attn: {name} has shape {tuple(tensor.shape)}; it takes {wanted}")
    return tensor.contiguous()


def integer(name: str, number: Any) -> Any:
    """From an int, a NumPy integer or a tensor of one. Reading a CUDA tensor waits for the GPU."""
    if isinstance(number, int | torch.SymInt):
        return number
    if isinstance(number, Tensor | np.ndarray | np.generic):
        tensor = torch.as_tensor(number)
        if tensor.numel() == 1 and not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.long().item()
    raise TypeError(f"cute_attn: {name} must be an int, not {type(number).__name__}")


def longest(name: str, number: Any, tokens: Tensor, value: Tensor) -> int:
    """A bound on the lengths of the sequences in `tokens`."""
    is_fused = tokens.element_size() == 2 and max(tokens.shape[2], value.shape[2]) <= 256
    if is_fused and isinstance(number, Tensor) and number.is_cuda and number.numel() == 1:
        return tokens.shape[0]  # A loose bound costs the fused kernels nothing, and needs no wait.
    bound: int = integer(name, number)
    if torch.compiler.is_compiling():
        torch._check(bound >= 0)  # A number from `.item()` is known only when the graph runs.
    elif bound < 0:
        raise ValueError(f"cute_attn: {name} is {bound}; 0 or more is accepted")
    return bound


def _real(name: str, number: Any) -> float:
    """From any kind of number, or a tensor of one."""
    if isinstance(number, float | int | torch.SymFloat | torch.SymInt):
        return cast(float, number)
    if isinstance(number, Tensor):
        if number.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(f"cute_attn: {name} gets no gradient; detach it")
        refuse_tangents(number)
    elif not hasattr(number, "__float__"):
        raise TypeError(f"cute_attn: {name} must be a number, not {type(number).__name__}")
    return float(number)


def checked_scale(given: Any, query: Tensor) -> float:
    if given is None:
        return 1 / math.sqrt(query.shape[3])
    number = _real("scale", given)
    if not -_LARGEST_FLOAT <= number <= _LARGEST_FLOAT:
        raise ValueError(f"cute_attn: scale is {number}; a finite number or None is accepted")
    return number


def is_causal_bias(mask: Any) -> bool:
    # The module takes seconds to import, and no such mask exists until it has been.
    bias = None if type(mask) is Tensor else sys.modules.get("torch.nn.attention.bias")
    return bias is not None and isinstance(mask, bias.CausalBias)


def causal_bias(mask: Any, is_causal: bool, causal_align: str) -> str | None:
    """The alignment that a `CausalBias` stands for; None for any other mask."""
    if not is_causal_bias(mask):
        return None
    if is_causal:
        raise ValueError("cute_attn: pass either a CausalBias or is_causal=True")
    if mask.variant == type(mask.variant).LOWER_RIGHT:
        return "bottom_right"
    if causal_align != "top_left":
        raise ValueError(
            f"cute_attn: causal_align is {causal_align!r}, but attn_mask is upper left"
        )
    return "top_left"


def _window(window: Any) -> list[int]:
    try:
        sides = [None if side is None else integer("window", side) for side in window]
    except TypeError:
        sides = []
    if len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ValueError(
            f"cute_attn: window is {window!r}; it takes (left, right), each None or at least 0"
        )
    return [OPEN if side is None else side for side in sides]


def _band(is_causal: bool, window: Any, causal_align: str) -> tuple[int, int, bool]:
    """The reach to the left and to the right, and whether the diagonal ends at the bottom right."""
    if causal_align != "top_left" and causal_align != "bottom_right":
        raise ValueError(
            f"cute_attn: causal_align is {causal_align!r}; it takes 'top_left' or 'bottom_right'"
        )
    left, right = (OPEN, OPEN) if window is None else _window(window)
    return left, 0 if is_causal else right, causal_align == "bottom_right"


def _softcap(given: Any) -> float:
    cap = _real("softcap", given)
    if not 0 < cap <= _LARGEST_FLOAT:
        raise ValueError(f"cute_attn: softcap is {cap}; a positive number or None is accepted")
    return cap


def _seed(dropout_p: float, query: Tensor) -> Tensor:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"cute_attn: dropout_p is {dropout_p}; 0 to 1 is accepted")
    return seeds.draw(query)


def _widened(name: str, tensor: Tensor, query: Tensor) -> Tensor:
    _require_tensor(name, tensor, query)
    if not tensor.is_floating_point():
        raise TypeError(f"cute_attn: {name} is {tensor.dtype}; floating types are accepted")
    return tensor.to(working_dtype(query)).contiguous()


def _slopes(tensor: Tensor, query: Tensor, folding: Folding | None) -> Tensor:
    tensor = _widened("alibi_slopes", tensor, query)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("cute_attn: alibi_slopes gets no gradient; detach it")
    folding = folding or Folding.of_batch(query.shape[0])
    whole = (*folding.batch, query.shape[1])
    if tensor.shape[-1:] != whole[-1:] or not broadcasts_to(tensor.shape, whole):
        raise ValueError(
            f"cute_attn: alibi_slopes has shape {tuple(tensor.shape)}; "
            f"{whole[-1:]} and {whole} are accepted"
        )
    return folding.fold(tensor[..., None, None])[..., 0, 0]


def _sinks(tensor: Tensor, query: Tensor) -> Tensor:
    tensor = _widened("sinks", tensor, query)
    if tensor.shape != query.shape[1:2]:
        raise ValueError(
            f"cute_attn: sinks has shape {tuple(tensor.shape)}; it takes ({query.shape[1]},)"
        )
    return tensor


def _family(kernel: str, query: Tensor) -> int:
    if kernel == "auto":
        return 0
    if kernel not in _FAMILIES:
        raise ValueError(f"cute_attn: kernel is {kernel!r}; {', '.join(_FAMILIES)} are accepted")
    if query.is_cpu:
        raise ValueError(
            f"cute_attn: kernel={kernel!r} needs CUDA tensors, and query is on the CPU"
        )
    return _FAMILIES[kernel]


def call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    folding: Folding | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool,
    scale: float | None,
    causal_align: str,
    window: Any,
    softcap: float | None = None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    kernel: str = "auto",
) -> Call:
    """Checks the options, for tensors that are already as the ops take them."""
    left, right, bottom_right = _band(is_causal, window, causal_align)
    dropout_p = _real("dropout_p", dropout_p)
    return Call(
        query,
        key,
        value,
        mask,
        None if alibi_slopes is None else _slopes(alibi_slopes, query, folding),
        None if sinks is None else _sinks(sinks, query),
        None if dropout_p == 0 else _seed(dropout_p, query),
        checked_scale(scale, query),
        0.0 if softcap is None else _softcap(softcap),
        dropout_p,
        left,
        right,
        bottom_right,
        deterministic,
        _family(kernel, query),
    )
