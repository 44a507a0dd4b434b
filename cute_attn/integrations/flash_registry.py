"""A provider for torch's flash registry: `register()`, then `activate_flash_attention_impl`.

It takes the place of aten's flash ops on CUDA. Those align causal masks to the bottom right, and
run below autograd, which keeps one float of LSE for the backward.
"""

from typing import Any

import torch
from torch import Tensor

from cute_attn import _torch
from cute_attn._api.kvcache import attend_cached
from cute_attn._api.options import Options, checked_call
from cute_attn._api.shapes import Folding
from cute_attn._call import Cache, CacheOptions, Call, Packing
from cute_attn._errors import UnsupportedError
from cute_attn._ops import attention as ops
from cute_attn.flash_attn._caches import varlen_over_cache

NAME = "cute_attn"


def register() -> None:
    from torch.nn.attention import register_flash_attention_impl

    register_flash_attention_impl(NAME, register_fn=_Overrides)


class _Overrides:
    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for name, kernel in {
            "_flash_attention_forward": forward,
            "_flash_attention_forward_no_dropout_inplace": forward_into,
            "_flash_attention_backward": backward,
            "_scaled_dot_product_flash_attention": sdpa_forward,
            "_scaled_dot_product_flash_attention_backward": sdpa_backward,
        }.items():
            if hasattr(torch.ops.aten, name):  # Older versions of torch lack the op with `out`.
                self._library.impl(name, kernel, "CUDA")

    def remove(self) -> None:
        _torch.destroy(self._library)


def _heads_first(tensor: Tensor) -> Tensor:
    """From (batch, rows, heads, dim), or from packed (tokens, heads, dim)."""
    return tensor.transpose(1, 2) if tensor.dim() == 4 else tensor.transpose(0, 1)[None]


def _rows_first(tensor: Tensor, packing: Packing | None) -> Tensor:
    """torch views packed results as flat buffers, even where the query's heads were broadcast."""
    return tensor.transpose(1, 2)[0].contiguous() if packing else tensor.transpose(1, 2)


def _options(
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    alibi_slopes: Tensor | None = None,
    num_splits: int | None = None,
    **others: Any,
) -> Options:
    for name, given in others.items():
        if given is not None:
            raise UnsupportedError(f"cute_attn: the flash provider takes no {name}")
    window = [None if x is None or x < 0 else x for x in (window_size_left, window_size_right)]
    return Options(
        dropout_p, is_causal, scale, causal_align="bottom_right", window=window,
        alibi_slopes=alibi_slopes, return_lse=True, batch_invariant=num_splits == 1,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip


def _bind(
    tensors: tuple[Tensor, Tensor, Tensor], lengths: tuple[Any, Any, int, int], options: Options
) -> tuple[Packing | None, Call]:
    packing = Packing(*lengths) if tensors[0].dim() == 3 else None
    batch = len(packing.query_offsets) - 1 if packing else len(tensors[0])
    query, key, value = map(_heads_first, tensors)
    return packing, checked_call(query, key, value, None, Folding.of_batch(batch), options)


def _over_cache(
    tensors: tuple[Tensor, Tensor, Tensor],
    lengths: tuple[Any, Any, int, int],
    seqused_k: Any,
    block_table: Tensor | None,
    options: Options,
    out: Tensor | None,
) -> Any:
    if tensors[0].dim() == 3:
        return varlen_over_cache(
            *tensors, *lengths[:3], seqused_k, block_table, CacheOptions(), options, out
        )
    query, key, value = map(_heads_first, tensors)
    cache = Cache(seqused_k, block_table, None, None)
    out, lse = attend_cached(query, key, value, cache, CacheOptions(), options)
    return _rows_first(out, None), lse


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    """`out` is an offer, which a call may leave unused."""
    if return_debug_mask:
        raise UnsupportedError("cute_attn: the flash provider takes no return_debug_mask")
    tensors, lengths = (query, key, value), (cum_seq_q, cum_seq_k, max_q, max_k)
    options = _options(dropout_p, is_causal, **keywords)
    if options.alibi_slopes is not None and any(x.requires_grad for x in tensors):
        raise UnsupportedError("cute_attn: aten's flash backward is not given alibi_slopes")
    seed = None
    if seqused_k is None and block_table is None:
        packing, call = _bind(tensors, lengths, options)
        result, lse = ops.PACKED_FORWARD(*packing, *call) if packing else ops.FORWARD(*call)
        result, lse = _rows_first(result, packing), lse.sum(-1)[0] if packing else lse.sum(-1)
        seed = call.seed
    elif dropout_p or any(x.requires_grad for x in tensors):
        raise UnsupportedError("cute_attn: seqused_k and block_table take no gradient or dropout")
    else:
        result, lse = _over_cache(tensors, lengths, seqused_k, block_table, options, out)
    state = query.new_empty(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    unused = query.new_empty((), dtype=torch.uint64)
    return result, lse, state.view(torch.uint64), unused, query.new_empty(0)


def forward_into(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    result, lse, *_ = forward(*arguments, out=out, **keywords)
    if result is not out:
        out.copy_(result)
    return lse


def backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    lengths = cum_seq_q, cum_seq_k, max_q, max_k
    packing, call = _bind((query, key, value), lengths, _options(0.0, is_causal, **keywords))
    if dropout_p:
        call = call._replace(dropout_p=dropout_p, seed=rng_state.view(torch.int64)[:1])
    lse = ops.split_lse(logsumexp[None] if packing else logsumexp)
    results = _heads_first(grad_out), None, _heads_first(out), lse, False
    grads = (
        ops.PACKED_BACKWARD(*packing, *results, *call) if packing else ops.BACKWARD(*results, *call)
    )
    return tuple(_rows_first(grad, packing) for grad in grads[:3])


def sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    lengths = None, None, q.shape[1], k.shape[1]
    out, lse, *rest = forward(
        q, k, v, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), lse, *lengths, *rest


def sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    transposed = (x.transpose(1, 2) for x in arguments[:5])
    return tuple(x.transpose(1, 2) for x in backward(*transposed, *arguments[5:], scale=scale))
