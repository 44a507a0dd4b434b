"""`sdpa` on float8_e4m3fn tensors: FP8 kernels take them as they are, others in bfloat16."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_attn import _torch, library
from cute_attn._api import arguments, shapes
from cute_attn._api.options import Options, checked_call
from cute_attn._api.precision import check_name, refusal_of_8bit
from cute_attn._call import FP8, Call, Descales
from cute_attn._reference.descales import dequantized

_NAMES = ("q_descale", "k_descale", "v_descale")
_BUILT = library.build_info()["variants"]
_WIDEST = max((x["dim"] for x in _BUILT if x["dtypes"] == ["e4m3"]), default=0)


def is_fp8(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype == FP8


def is_meant(query: Any, key: Any, value: Any, options: Options) -> bool:
    """Without descales, autocast casts these tensors as it does any others."""
    if options.has_descales:
        return True
    return is_fp8(query) and is_fp8(key) and is_fp8(value) and not arguments.autocast_dtype(query)


def _descale(name: str, given: Any, query: Tensor, shape: Sequence[int]) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(given, Tensor) or (given.dim() == 0 and given.device != query.device):
        given = query.new_full((), arguments.real(name, given), dtype=torch.float32)
    arguments.require_tensor(name, given, query)
    if not given.is_floating_point():
        raise TypeError(f"cute_attn: {name} is {given.dtype}; floating types are accepted")
    if not shapes.broadcasts_to(given.shape, shape):
        raise ValueError(
            f"cute_attn: {name} has shape {tuple(given.shape)}; it must broadcast to {shape}"
        )
    arguments.refuse_gradients("attention with descales", {name: given})
    expanded: Tensor = given.float().expand(shape)
    return expanded


def checked_descales(given: Sequence[Any], query: Tensor, shape: Sequence[int]) -> Descales:
    """`shape` is that of the batch and the K/V heads."""
    return Descales(*[_descale(*pair, query, shape) for pair in zip(_NAMES, given, strict=True)])


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    descales: Descales
    has_masks: bool
    options: Options

    @staticmethod
    def checked(
        query: Any, key: Any, value: Any, mask: Any, bias: Any, options: Options
    ) -> "Operands":
        tensors = {"query": query, "key": key, "value": value}
        for name, tensor in tensors.items():
            arguments.require_tensor(name, tensor, query)
            if not is_fp8(tensor):
                raise TypeError(
                    f"cute_attn: descales go with float8_e4m3fn, but {name} is {tensor.dtype}"
                )
        others = {"attn_mask": mask, "bias": bias, "sinks": options.sinks}
        arguments.refuse_gradients("attention on float8_e4m3fn", tensors | others)
        check_name(options.precision)
        shape = shapes.of_descales(query.shape, key.shape, value.shape, options.enable_gqa)
        given = options.q_descale, options.k_descale, options.v_descale
        has_masks = mask is not None or bias is not None
        return Operands(
            query, key, value, checked_descales(given, query, shape), has_masks, options
        )

    def call(self) -> Call | None:
        """The arguments of the op on FP8 tensors, if this build has a kernel for them."""
        query, key, value, _, has_masks, options = self
        if (
            has_masks
            or not query.is_cuda
            or not shapes.are_folded(query.shape, key.shape, value.shape, options.enable_gqa)
            or max(query.shape[3], value.shape[3]) > _WIDEST
            or options.kernel == "sm80"
            or torch.cuda.get_device_properties(query.device).major != 9
            or refusal_of_8bit(query, key, value, None, None, options)
            or _torch.is_transformed()
        ):
            return None
        call = checked_call(query, key, value, None, None, options._replace(precision="8bit"))
        return call if call.scale > 0 else None

    def dequantized(self) -> tuple[Tensor, Tensor, Tensor, Options]:
        """Quantising these again would only add to their error."""
        pairs = zip(self[:3], self.descales, strict=True)
        query, key, value = [dequantized(*pair, torch.bfloat16) for pair in pairs]
        return query, key, value, self.options._replace(precision=None)
