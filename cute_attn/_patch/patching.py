"""`patch` and `install`, which put the functions of routing.py in the place of torch's."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from cute_attn import _torch
from cute_attn._api.precision import check_name
from cute_attn._ops import supervision
from cute_attn._patch import routing

_lock = threading.Lock()
_holders: dict["Handle", str | None] = {}  # Each has a precision, and the newest one's holds.
_undo = ExitStack()


class Handle:
    """Keeps the patch in place until `remove`. It ends when the last holder lets go."""

    def __init__(self, precision: str | None = None) -> None:
        check_name(precision)
        with _lock:
            if not _holders:
                with ExitStack() as undo:
                    _apply(undo)
                    _undo.push(undo.pop_all())
            _holders[self] = precision
            _follow_the_newest()

    def remove(self) -> None:
        with _lock:
            if self not in _holders:
                return
            del _holders[self]
            _follow_the_newest()
            if not _holders:
                _undo.close()


def _follow_the_newest() -> None:
    routing.precision = next(reversed(_holders.values()), None)
    if F.multi_head_attention_forward in routing.MULTI_HEAD.values():
        F.multi_head_attention_forward = routing.MULTI_HEAD[routing.precision]


def install(*, precision: str | None = None) -> Handle:
    """`patch()` for the rest of the process, or until the handle's `remove()`."""
    return Handle(precision)


@contextmanager
def patch(*, precision: str | None = None) -> Iterator[None]:
    """Within it, in every thread, `F.scaled_dot_product_attention` runs on `sdpa`.

    A call that `sdpa` cannot serve goes to torch, with one warning for each reason, and a block
    that meets no call at all warns too. A checkpointed model needs its backward inside the block,
    so that the recomputation matches.

    `precision` is `sdpa`'s. A call for which it would raise runs without it, and warns once.
    """
    handle = install(precision=precision)
    before = supervision.calls, routing.calls_left
    try:
        yield
    finally:
        handle.remove()
    if before == (supervision.calls, routing.calls_left):
        warnings.warn(
            "cute_attn.patch: this block served no call: nothing in it reached torch's "
            "scaled_dot_product_attention, unless by replaying a CUDA graph",
            stacklevel=3,
        )


def _apply(undo: ExitStack) -> None:
    def replace(name: str, function: Any) -> None:
        undo.callback(setattr, F, name, getattr(F, name))
        setattr(F, name, function)

    routing.reasons_given.clear()
    _tell_the_compilers()
    # torch.compile sees, and guards on, names. Another wrapper of this one, such as that of
    # context_parallel, must stay in charge.
    if F.scaled_dot_product_attention is _torch.SDPA:
        replace("scaled_dot_product_attention", routing.scaled_dot_product_attention)
    replace("multi_head_attention_forward", routing.multi_head_attention_forward)
    # These are for callers that took the function before now, and for those in C++.
    overrides = torch.library.Library("aten", "IMPL")
    undo.callback(_torch.destroy, overrides)
    for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
        overrides.impl(routing.ATEN_SDPA, routing.sdpa_kernel, key)


def _tell_the_compilers() -> None:
    _torch.load_dynamo_rules()
    torch.compiler.allow_in_graph(list(routing.MULTI_HEAD.values()))
    for function in routing.RUN_WHILE_TRACING:
        torch.compiler.assume_constant_result(function)
    # A script outlives the patch, so it gets torch's op.
    _torch.register_script_builtin(
        routing.scaled_dot_product_attention, "aten::scaled_dot_product_attention"
    )
