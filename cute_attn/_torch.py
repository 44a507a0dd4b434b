"""Every use of torch's private names, so that a new release of torch can break only this file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as aot_config
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.jit._builtins import _register_builtin as register_script_builtin
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_map_only

__all__ = [
    "aot_config",
    "enable_single_level_autograd_function",
    "is_fake",
    "register_script_builtin",
    "tree_map_only",
]

SDPA = torch._C._nn.scaled_dot_product_attention
SDPBackend = torch._C._SDPBackend
SingleLevelFunction = torch.autograd.function._SingleLevelFunction

any_requires_grad = torch._C._any_requires_grad
below_autograd = torch._C._AutoDispatchBelowAutograd
check_at_run_time = torch._check
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
sdp_priority_order = torch._C._get_sdp_priority_order
set_forward_ad_enabled = forward_ad._set_fwd_grad_enabled
spin_on_gpu = torch.cuda._sleep

_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_are_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # torch is retiring it.


def is_jit_tracing() -> bool:
    return not torch.compiler.is_compiling() and _is_tracing()


def is_exporting() -> bool:
    """Within torch.compile, torch 2.11's own `is_exporting` is always true."""
    return torch.compiler._is_exporting_flag


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return _are_transforms_active() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a compiler, a transform, a tracer or a mode would see the call of an op."""
    return (
        torch.compiler.is_compiling()
        or _are_transforms_active()
        or forward_ad._current_level >= 0
        or _dispatch_modes() > 0
        or _is_tracing()
    )


def is_below_autograd() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)


def wrap_handle(op: Any, wrap: Callable[[Any], Any]) -> Any:
    """Wraps the handle through which every caller reaches an op, and returns the new one."""
    op._op = wrap(op._op)
    return op._op


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def register_container(kind: type, tensors: tuple[str, ...], constant: str) -> None:
    """Shows torch's tools the tensors of a class that is made of them and one constant."""
    register_pytree_node(
        kind,
        lambda x: ([getattr(x, name) for name in tensors], getattr(x, constant)),
        lambda values, context: kind(*values, context),
        flatten_with_keys_fn=lambda x: (
            [(GetAttrKey(name), getattr(x, name)) for name in tensors],
            getattr(x, constant),
        ),
    )


def load_dynamo_rules() -> None:
    """Dynamo looks torch's functions up by name, once. That must happen before they are patched."""
    from torch._dynamo import trace_rules  # The import takes seconds.

    trace_rules.get_torch_obj_rule_map()


def context_parallel_engine() -> Any:
    """torch's ring: its forward, its backward and its options."""
    from torch.distributed.tensor.experimental._context_parallel import _attention as engine

    return (
        engine._templated_ring_attention,
        engine._templated_ring_attention_backward,
        engine._cp_options,
    )


def attend_under_causal_bias(
    query: Any, key: Any, value: Any, bias: Any, *rest: Any, **keywords: Any
) -> Any:
    return bias._dispatch(query, key, value, bias, *rest, **keywords)


def ragged_dim(nested: Any) -> int:
    dim: int = nested._ragged_idx
    return dim


def known_lengths(nested: Any) -> tuple[int | None, int | None]:
    """The shortest and the longest length of a jagged tensor, as far as the host knows them."""
    return nested._maybe_min_seqlen, nested._maybe_max_seqlen


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def count_of_writes(tensor: Tensor) -> int:
    return tensor._version
