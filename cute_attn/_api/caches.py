"""The checks that `kvcache_sdpa` and `paged_sdpa` share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_attn._api import arguments, fp8, shapes
from cute_attn._api.options import Options
from cute_attn._call import FP8, CacheOptions


def widened(
    query: Tensor, key_cache: Tensor, key: Tensor | None, out: Any, options: Options
) -> tuple[Tensor, Options]:
    """Either 16-bit type holds FP8 queries exactly. Over an FP8 cache they allow 8-bit products."""
    if not fp8.is_fp8(query):
        return query, options
    others = (x.dtype for x in (key_cache, key, out) if isinstance(x, Tensor))
    dtype = next((x for x in others if x != FP8), torch.bfloat16)
    return query.to(dtype), options._replace(precision="8bit" if fp8.is_fp8(key_cache) else None)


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
    is_fp8 = key_cache.dtype == FP8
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
    arguments.refuse_gradients("attention over a cache", given)


def check_appended(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, rows: Sequence[int]
) -> None:
    """`rows` is the shape that key and value have before their last dims."""
    for name, fresh, cache in (("key", key, key_cache), ("value", value, value_cache)):
        shapes.check_shape(name, fresh, (*rows, cache.shape[3]))
        shapes.check_written(f"{name}_cache", cache, cache.shape)


def checked_options(
    given: CacheOptions, q_descale: Any, query: Tensor, batch: int, kv_heads: int
) -> CacheOptions:
    padding, cos, sin = given.left_padding, given.rotary_cos, given.rotary_sin
    if padding is not None:
        padding = arguments.indices("cache_leftpad", padding, query, (batch,))
    if cos is not None and sin is not None:
        cos, sin = _rotary_tables(cos, sin, query)
    of_queries, of_keys, of_values = fp8.checked_descales(
        (q_descale, given.key_descale, given.value_descale), query, (batch, kv_heads)
    )
    of_scores = of_queries if of_queries is None or of_keys is None else of_queries * of_keys
    interleaved = bool(given.rotary_interleaved)
    return CacheOptions(of_keys, of_values, padding, of_scores, cos, sin, interleaved)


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
