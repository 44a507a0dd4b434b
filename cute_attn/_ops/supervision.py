"""Counts the calls of the ops, and gives their errors their types."""

import functools
from typing import Any

import torch

import cute_attn.library  # noqa: F401  (defines the ops)
from cute_attn import _torch
from cute_attn._errors import UnsupportedError, typed

calls = 0  # It counts in all threads, with no lock, so only whether it moves is reliable.


def supervise(op: Any) -> Any:
    """Returns the op's handle, which costs less host time than the op itself.

    Compiled graphs and exported programs call the op past all of our functions, so the handle is
    the only place that sees every call.
    """

    def wrap(handle: Any) -> Any:
        @functools.wraps(handle)
        def supervised(*arguments: Any, **keywords: Any) -> Any:
            global calls
            try:
                results = handle(*arguments, **keywords)
            except RuntimeError as error:
                raise typed(error) from error.__cause__
            calls += 1
            return results

        return supervised

    return _torch.wrap_handle(op, wrap)


@functools.cache
def refusal_of_card(index: int) -> str | None:
    """Why no kernel of this build can run on a CUDA device, if none can."""
    try:
        torch.ops.cute_attn.require_card(index)
    except RuntimeError as error:
        if not isinstance(refusal := typed(error), UnsupportedError):
            raise
        return str(refusal).removeprefix("cute_attn: ")
    return None
