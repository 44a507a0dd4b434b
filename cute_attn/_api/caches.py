"""The checks that `kvcache_sdpa` and `paged_sdpa` share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_attn._api import arguments, shapes
from cute_attn._call import CacheOptions
from cute_attn._errors import UnsupportedError
from cute_attn._ops.registration import refuse_tangents


def checked_tensors(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, key: Tensor | None, value: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The three that are no cache. Under autocast they take the cache's dtype, FP8 aside."""
    if (key is None) != (value is None):
        raise ValueError("cute_attn: pass both key and value, or neither")
    caches = {"key_cache": key_cache, "value_cache": value_cache}
    others = {"query": query}
    if key is not None and value is not None:
        others |= {"key": key, "value": value}
    for name, tensor in (others | caches).items():
        arguments.require_tensor(name, tensor, query)
    is_fp8 = key_cache.dtype == torch.float8_e4m3fn
    dtype = query.dtype if is_fp8 else key_cache.dtype
    if (lowered := arguments.autocast_dtype(query)) is not None:
        dtype = lowered if is_fp8 else dtype
        others = {name: arguments.autocast(x, dtype) for name, x in others.items()}
    if (
        dtype not in arguments.DTYPES
        or value_cache.dtype != key_cache.dtype
        or any(x.dtype != dtype for x in others.values())
    ):
        listed = ", ".join(f"{name} {x.dtype}" for name, x in (others | caches).items())
        raise TypeError(
            "cute_attn: the dtypes must be the same floating type, apart from two caches in "
            f"float8_e4m3fn, but are: {listed}"
        )
    return others["query"], others.get("key"), others.get("value")


def refuse_gradients(**given: Any) -> None:
    if torch.is_grad_enabled():
        for name, tensor in given.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise UnsupportedError(
                    f"cute_attn: attention over a cache has no gradient, but {name} requires one; "
                    "call it under torch.no_grad()"
                )
    refuse_tangents(*given.values())


def check_appended(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, rows: Sequence[int]
) -> None:
    """`rows` is the shape that key and value have before their last dims."""
    for name, fresh, cache in (("key", key, key_cache), ("value", value, value_cache)):
        shapes.check_shape(name, fresh, (*rows, cache.shape[3]))
        shapes.check_written(f"{name}_cache", cache, cache.shape)


def descale(name: str, given: Any, query: Tensor, shape: tuple[int, int]) -> Tensor | None:
    """`shape` is (sequences, K/V heads)."""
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
    refuse_gradients(**{name: given})
    expanded: Tensor = given.float().expand(shape)
    return expanded


def checked_options(given: CacheOptions, query: Tensor, batch: int, kv_heads: int) -> CacheOptions:
    padding, cos, sin = given.left_padding, given.rotary_cos, given.rotary_sin
    if padding is not None:
        padding = arguments.indices("cache_leftpad", padding, query, (batch,))
    if cos is not None and sin is not None:
        cos, sin = _rotary_tables(cos, sin, query)
    return CacheOptions(
        descale("k_descale", given.key_descale, query, (batch, kv_heads)),
        descale("v_descale", given.value_descale, query, (batch, kv_heads)),
        padding,
        cos,
        sin,
        bool(given.rotary_interleaved),
    )


def _rotary_tables(cos: Tensor, sin: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    arguments.require_tensor("rotary_cos", cos, query)
    arguments.require_tensor("rotary_sin", sin, query)
    most = query.shape[-1] // 2
    if cos.shape != sin.shape or cos.dim() != 2 or len(cos) == 0 or cos.shape[1] > most:
        raise ValueError(
            f"cute_attn: rotary_cos is {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}; "
            f"both take (positions, up to {most})"
        )
    dtype = query.dtype if cos.dtype == sin.dtype == query.dtype else torch.float32
    return cos.to(dtype).contiguous(), sin.to(dtype).contiguous()
