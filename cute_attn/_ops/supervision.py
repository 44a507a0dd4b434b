"""Counts the calls of the ops, and gives their errors their types."""

import functools
import json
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
def card(index: int) -> dict[str, Any]:
    """What plans know of a CUDA device; or as "refusal", why no kernel of this build runs on it."""
    try:
        return dict(json.loads(torch.ops.cute_attn.describe_card(index)))
    except RuntimeError as error:
        if not isinstance(refusal := typed(error), UnsupportedError):
            raise
        return {"refusal": str(refusal).removeprefix("cute_attn: ")}
