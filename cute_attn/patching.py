"""`patch`, which sends torch's own SDPA calls to `sdpa`."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cute_attn import library
from cute_attn.attention import sdpa

_TORCH_SDPA = torch._C._nn.scaled_dot_product_attention
_TORCH_MULTI_HEAD = F.multi_head_attention_forward
_ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_WIDEST = max(
    variant["dim"] for variant in library.build_info()["variants"] if "forward" in variant["name"]
)

_warned: set[str] = set()
_depth = 0


@contextmanager
def patch() -> Iterator[None]:
    """Within it, in every thread, `F.scaled_dot_product_attention` runs on `sdpa`.

    A call that `sdpa` cannot serve goes to torch, with one warning for each reason. A checkpointed
    model needs its backward inside too, so that the recomputation matches.
    """
    global _depth
    with ExitStack() as undo:
        if _depth == 0:
            _install(undo)
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1


def _install(undo: ExitStack) -> None:
    def replace(name: str, function: Any) -> None:
        undo.callback(setattr, F, name, getattr(F, name))
        setattr(F, name, function)

    _warned.clear()
    _tell_the_compiler()
    # torch.compile sees, and guards on, names. Another wrapper of this one, such as that of
    # context_parallel, must stay in charge.
    if F.scaled_dot_product_attention is _TORCH_SDPA:
        replace("scaled_dot_product_attention", scaled_dot_product_attention)
    replace("multi_head_attention_forward", multi_head_attention_forward)
    # Its fused inference path has an attention of its own.
    undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    # For callers that took the function before now.
    overrides = torch.library.Library("aten", "IMPL")
    undo.callback(overrides._destroy)
    for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
        overrides.impl(_ATEN_SDPA, _in_the_dispatcher, key)


def _tell_the_compiler() -> None:
    from torch._dynamo import trace_rules  # Takes seconds, so not before it is needed.

    trace_rules.get_torch_obj_rule_map()  # It looks torch's functions up by name, once.
    torch.compiler.allow_in_graph(multi_head_attention_forward)
    torch.compiler.assume_constant_result(_warn)  # It then runs while the compiler traces.


def multi_head_attention_forward(*arguments: Any, **keywords: Any) -> Any:
    """Under its own name, a compiled graph of it would be reused across the patch's borders."""
    return _TORCH_MULTI_HEAD(*arguments, **keywords)


def _refusal(query: Tensor, value: Tensor) -> str | None:
    """What must be known before the call, because a compiled one could not turn back."""
    if hasattr(query, "placements") and any(x.is_shard(2) for x in query.placements):
        return "the sequence is sharded; see cute_attn.integrations.distributed.ring_sdpa"
    if not (query.is_cuda or query.is_cpu):
        return f"the tensors are on {query.device.type}"
    if query.is_nested and query.layout != torch.jagged:
        return "nested tensors are not torch.jagged"
    if query.is_cuda and query.dtype == torch.float64:
        return "float64 has no CUDA kernel"
    if query.is_cuda and max(query.shape[-1], value.shape[-1]) > _WIDEST:
        return f"a head dim is over {_WIDEST}"
    return None


def _warn(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"cute_attn.patch: leaving a call to torch: {reason}", stacklevel=4)


def _served(otherwise: Any, query: Any, key: Any, value: Any, *rest: Any, **keywords: Any) -> Any:
    reason = _refusal(query, value)
    if reason is None:
        try:
            return sdpa(query, key, value, *rest, **keywords)
        except (TypeError, ValueError, RuntimeError) as error:
            if not str(error).startswith("cute_attn: "):
                raise
            reason = str(error).removeprefix("cute_attn: ").partition("\n")[0]
    out = otherwise(query, key, value, *rest, **keywords)  # A mistake raises torch's error here.
    _warn(reason)
    return out


def _on_torch(*arguments: Any, **keywords: Any) -> Any:
    is_plain = all(type(x) is Tensor and not x.is_nested for x in arguments[:3])
    if is_plain and not torch.compiler.is_compiling():
        return _ATEN_SDPA.decompose(*arguments, **keywords)  # Past our kernel in the dispatcher.
    return _TORCH_SDPA(*arguments, **keywords)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    return _served(
        _on_torch,
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )


def _in_the_dispatcher(query: Tensor, *arguments: Any, **keywords: Any) -> Any:
    # A subclass is being traced, and the trace would outlive the patch; or it has been refused.
    if type(query) not in (Tensor, torch.nn.Parameter):
        return _ATEN_SDPA.decompose(query, *arguments, **keywords)
    return _served(_ATEN_SDPA.decompose, query, *arguments, **keywords)
