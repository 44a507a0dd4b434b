"""What stands in for torch's attention under `patch`: a call goes to `sdpa`, or back to torch."""

import sys
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as backends

from cute_attn import _torch, library
from cute_attn._api.attention import sdpa
from cute_attn._api.options import Options, is_causal_bias
from cute_attn._api.precision import refusal_of_8bit
from cute_attn._errors import UnsupportedError
from cute_attn._ops import supervision

ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_TORCH_MULTI_HEAD = F.multi_head_attention_forward
_MATH = _torch.SDPBackend.MATH.value
_IS_ENABLED = {
    _MATH: backends.math_sdp_enabled,
    _torch.SDPBackend.FLASH_ATTENTION.value: backends.flash_sdp_enabled,
    _torch.SDPBackend.EFFICIENT_ATTENTION.value: backends.mem_efficient_sdp_enabled,
    _torch.SDPBackend.CUDNN_ATTENTION.value: backends.cudnn_sdp_enabled,
}
_WIDEST = max(x["dim"] for x in library.build_info()["variants"] if x["pass"] == "forward")
# Of the classes that implement ops by themselves, these know ours or pass it on.
_KNOWN_CLASSES = ("FakeTensor", "FunctionalTensor", "DTensor", "NestedTensor")

reasons_given: set[str] = set()
calls_left = 0
precision: str | None = None


def _warn_once(message: str) -> None:
    if message not in reasons_given:
        reasons_given.add(message)
        warnings.warn(f"cute_attn.patch: {message}", stacklevel=5)


def _left_to_torch(reason: str) -> None:
    global calls_left
    calls_left += 1
    _warn_once(f"leaving a call to torch: {reason}")


def _prefers_math() -> bool:
    for backend in _torch.sdp_priority_order():
        if backend in _IS_ENABLED and _IS_ENABLED[backend]():
            return bool(backend == _MATH)
    return False


def _refusal_of_state() -> str | None:
    onnx = sys.modules.get("torch.onnx")
    if _torch.is_jit_tracing() or (onnx and onnx.is_in_onnx_export()):
        return "TorchScript and ONNX need torch's op"
    return "sdpa_kernel asks for the math back end" if _prefers_math() else None


def _fact_of_card(index: int, name: str) -> Any:
    return supervision.card(index).get(name)


def _expected_loss(
    index: int, query: Tensor, key: Tensor, value: Tensor, is_plain: bool
) -> str | None:
    if query.dtype != torch.float32 or torch.is_autocast_enabled("cuda"):
        if is_plain and _fact_of_card(index, "capability") // 10 == 10:
            return "torch has kernels of this card's own for plain 16-bit calls"
    elif not (_fact_of_card(index, "has_fast_fp64") or query.is_nested) and (
        min(query.shape[-2], key.shape[-2]) <= _fact_of_card(index, "longest_in_fp64")
        or min(query.shape[-1], value.shape[-1]) <= _fact_of_card(index, "widest_in_fp64")
    ):
        return "short float32 calls take fp64 products, at which this card is slow"
    return None


def _refusal_of_class(kind: type) -> str | None:
    if not issubclass(kind, Tensor):
        return f"{kind.__name__} is no tensor"
    implements_ops = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    if implements_ops and kind.__name__ not in _KNOWN_CLASSES:
        return f"{kind.__name__} implements its own ops"
    return None


RUN_WHILE_TRACING = (
    _warn_once,
    _left_to_torch,
    _refusal_of_state,
    _fact_of_card,
    _refusal_of_class,
)


def _refusal(query: Any, key: Any, value: Any, mask: Any = None, dropout_p: Any = 0) -> str | None:
    """What must be known before the call, because a compiled one could not turn back."""
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if type(x) is not Tensor and (reason := _refusal_of_class(type(x))):
            return reason
    if reason := _refusal_of_state():
        return reason
    if hasattr(query, "placements") and any(x.is_shard(2) for x in query.placements):
        return "the sequence is sharded; see cute_attn.integrations.distributed.ring_sdpa"
    if query.is_nested and query.layout != torch.jagged:
        return "nested tensors are not torch.jagged"
    if not query.is_cuda:
        return None if query.is_cpu else f"the tensors are on {query.device.type}"
    if query.dtype == torch.float64:
        return "float64 has no CUDA kernel"
    if min(query.dim(), key.dim(), value.dim()) < 2:
        return None  # `sdpa` explains the mistake.
    if max(query.shape[-1], value.shape[-1]) > _WIDEST:
        return f"a head dim is over {_WIDEST}"
    index = query.device.index
    refusal: str | None = _fact_of_card(index, "refusal")
    return refusal or _expected_loss(index, query, key, value, mask is None and not dropout_p)


def _precision_for(
    query: Any, key: Any, value: Any, mask: Any = None, dropout_p: Any = 0
) -> str | None:
    if precision and (reason := refusal_of_8bit(query, key, value, mask, None, Options(dropout_p))):
        _warn_once(f"running a call in full precision: {reason}")
        return None
    return precision


def _routed(otherwise: Any, *arguments: Any, **keywords: Any) -> Any:
    reason = _refusal(*arguments[:5])
    if reason is None:
        try:
            return sdpa(*arguments, **keywords, precision=_precision_for(*arguments[:5]))
        # A failed launch is a bare RuntimeError, and must not be hidden.
        except (UnsupportedError, TypeError, ValueError) as error:
            if not str(error).startswith("cute_attn: "):
                raise
            reason = str(error).removeprefix("cute_attn: ").partition("\n")[0]
    out = otherwise(*arguments, **keywords)  # A mistake raises torch's error here.
    _left_to_torch(reason)
    return out


def _on_torch(query: Any, key: Any, value: Any, mask: Any, *rest: Any, **keywords: Any) -> Any:
    if is_causal_bias(mask):  # It would not know torch's function under the patch.
        return _torch.attend_under_causal_bias(query, key, value, mask, *rest, **keywords)
    return _torch.SDPA(query, key, value, mask, *rest, **keywords)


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
    return _routed(
        _on_torch, query, key, value, attn_mask, dropout_p, is_causal,
        scale=scale, enable_gqa=enable_gqa,
    )  # fmt: skip


def sdpa_kernel(query: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """A call that has been left to torch comes here too, and is refused again."""
    # A subclass is being traced, and the trace would outlive the patch; or it has been refused.
    if type(query) not in (Tensor, torch.nn.Parameter):
        return ATEN_SDPA.decompose(query, *arguments, **keywords)
    return _routed(ATEN_SDPA.decompose, query, *arguments, **keywords)


def multi_head_attention_forward(*arguments: Any, **keywords: Any) -> Any:
    """Under its own name, a compiled graph of it would be reused across the patch's borders."""
    return _TORCH_MULTI_HEAD(*arguments, **keywords)


def multi_head_attention_forward_8bit(*arguments: Any, **keywords: Any) -> Any:
    """Nor must that graph be reused at another precision."""
    return _TORCH_MULTI_HEAD(*arguments, **keywords)


MULTI_HEAD = {None: multi_head_attention_forward, "8bit": multi_head_attention_forward_8bit}
for _function in MULTI_HEAD.values():
    _function.__prepare_scriptable__ = lambda: _TORCH_MULTI_HEAD  # type: ignore[attr-defined]
