"""Refuses the keywords that the attention function does not know, where they could matter.

Models pass on whatever keywords they were called with, so most unknown ones mean nothing.
"""

import ast
import functools
import inspect
import sys
import textwrap
from typing import Any

from cute_attn._errors import UnsupportedError

_REFUSED = {"block_indices", "head_mask", "cache", "output_attentions"}
_HARMLESS = {
    "cache_position",
    "logits_to_keep",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "seq_idx",
    "use_cache",
}


def refuse(name: str) -> UnsupportedError:
    return UnsupportedError(f'cute_attn: {name} is not supported; use attn_implementation="eager"')


def check(layer: Any, unknown: dict[str, Any]) -> None:
    for name, given in unknown.items():
        if name in _HARMLESS or given is None or given is False:
            continue
        if could_matter(type(layer), name):
            raise refuse(name)


def could_matter(layer: type, name: str) -> bool:
    known = _keywords_of(layer)
    return name in _REFUSED or known is None or name in known


@functools.cache
def _keywords_of(layer: type) -> frozenset[str] | None:
    """Those that a layer passes by name, or that its eager attention reads. None if it has none."""
    eager = [
        inspect.unwrap(function).__code__
        for base in layer.__mro__
        for name, function in vars(sys.modules.get(base.__module__, sys)).items()
        if name.endswith("eager_attention_forward")
    ]
    if not eager:
        return None
    names = {
        x for code in eager for x in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    }
    names |= {x for code in eager for x in code.co_consts if isinstance(x, str)}
    try:
        source = ast.parse(textwrap.dedent(inspect.getsource(layer.forward)))  # type: ignore[attr-defined]
    except (OSError, SyntaxError):
        return None
    calls = (x for x in ast.walk(source) if isinstance(x, ast.Call))
    passed = (x.keywords for x in calls if "interface" in ast.unparse(x.func))
    return frozenset(names | {keyword.arg for each in passed for keyword in each if keyword.arg})
