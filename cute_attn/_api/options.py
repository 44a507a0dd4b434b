"""The options of attention, and how they become the arguments of an op."""

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_attn._api.arguments import integer, real, refuse_tangents, require_tensor
from cute_attn._api.shapes import Folding, broadcasts_to
from cute_attn._call import OPEN, Call, working_dtype
from cute_attn._errors import UnsupportedError
from cute_attn._ops import seeds

_LARGEST_FLOAT = torch.finfo(torch.float32).max  # The kernels hold numbers in this type.
_FAMILIES = {"auto": 0, "sm80": 80, "sm90": 90}


class Options(NamedTuple):
    """`sdpa`'s arguments after the mask, in their order, as the caller gave them."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    causal_align: str = "top_left"
    window: Any = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    return_lse: bool = False
    deterministic: bool | None = None
    kernel: str = "auto"
    batch_invariant: bool = False
    precision: str | None = None
    q_descale: Tensor | float | None = None
    k_descale: Tensor | float | None = None
    v_descale: Tensor | float | None = None

    @property
    def has_descales(self) -> bool:
        return not self.q_descale is self.k_descale is self.v_descale is None


def checked_scale(given: Any, query: Tensor) -> float:
    if given is None:
        return 1 / math.sqrt(query.shape[3])
    number = real("scale", given)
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
    cap = real("softcap", given)
    if not 0 < cap <= _LARGEST_FLOAT:
        raise ValueError(f"cute_attn: softcap is {cap}; a positive number or None is accepted")
    return cap


def _seed(dropout_p: float, query: Tensor) -> Tensor:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"cute_attn: dropout_p is {dropout_p}; 0 to 1 is accepted")
    return seeds.draw(query)


def _widened(name: str, tensor: Tensor, query: Tensor) -> Tensor:
    require_tensor(name, tensor, query)
    if not tensor.is_floating_point():
        raise TypeError(f"cute_attn: {name} is {tensor.dtype}; floating types are accepted")
    return tensor.to(working_dtype(query)).contiguous()


def _slopes(tensor: Tensor, query: Tensor, folding: Folding | None) -> Tensor:
    tensor = _widened("alibi_slopes", tensor, query)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("cute_attn: alibi_slopes gets no gradient; detach it")
    refuse_tangents("alibi_slopes", tensor)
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


def checked_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    folding: Folding | None,
    options: Options,
) -> Call:
    """Checks the options, for tensors that are already as the ops take them."""
    left, right, bottom_right = _band(options.is_causal, options.window, options.causal_align)
    dropout_p = real("dropout_p", options.dropout_p)
    return Call(
        query,
        key,
        value,
        mask,
        None if options.alibi_slopes is None else _slopes(options.alibi_slopes, query, folding),
        None if options.sinks is None else _sinks(options.sinks, query),
        None if dropout_p == 0 else _seed(dropout_p, query),
        checked_scale(options.scale, query),
        0.0 if options.softcap is None else _softcap(options.softcap),
        dropout_p,
        left,
        right,
        bottom_right,
        options.deterministic,
        _family(options.kernel, query),
        bool(options.batch_invariant),
        None,
        options.precision is not None,
    )
