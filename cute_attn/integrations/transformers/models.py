"""Fits a model to the implementation's name, as it is built or switched.

transformers has no callback for either moment, so `watch` wraps three methods of its base class.
"""

import functools
import inspect
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

NAME = "cute_attn"
# A vision or audio tower passes offsets only to a name with "flash" in it. Any other implementation
# gets one call for each image or window.
NAME_FOR_OFFSETS = "cute_attn_flash"
# Under a name with "flash" in it, continuous batching builds no mask.
NAME_FOR_BATCHING = "cute_attn_flash_batching"
KNOWS_CAUSALITY = "_cute_attn_knows_causality"


@functools.cache
def watch() -> None:
    from transformers import PreTrainedModel

    def wrap(name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(PreTrainedModel, name)

        @functools.wraps(original)
        def method(model: Any, *arguments: Any, **keywords: Any) -> Any:
            return wrapper(functools.partial(original, model), model, *arguments, **keywords)

        setattr(PreTrainedModel, name, method)

    wrap("_check_and_adjust_attn_implementation", _before_building)
    wrap("post_init", _after_building)
    wrap("set_attn_implementation", _after_building)


def _before_building(
    check: Any, model: Any, attn_implementation: Any, *arguments: Any, **keywords: Any
) -> Any:
    if attn_implementation == NAME_FOR_BATCHING:
        return attn_implementation
    if attn_implementation in (NAME, NAME_FOR_OFFSETS):
        attn_implementation = NAME  # transformers would look for the other name on the Hub.
        # Older models look their own attention class up by the implementation's name.
        for base in type(model).__mro__:
            for name, classes in vars(sys.modules.get(base.__module__, sys)).items():
                if name.endswith("_CLASSES") and isinstance(classes, dict) and "eager" in classes:
                    classes.setdefault(NAME, classes.get("sdpa", classes["eager"]))
    return check(attn_implementation, *arguments, **keywords)


def _after_building(build: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
    build(*arguments, **keywords)
    configs = [x.config for x in model.modules() if hasattr(x, "config")]
    names = [getattr(config, "_attn_implementation", None) for config in configs]
    if NAME not in names and NAME_FOR_OFFSETS not in names:
        return
    layers = [x for x in model.modules() if _calls_the_interface(x)]
    # Eager attention never reads a layer's `is_causal`, so it is wrong in some models that have no
    # other. The innermost model around a layer comes first here.
    for part in reversed([x for x in model.modules() if hasattr(x, "_supports_sdpa")]):
        knows = part._supports_sdpa or part._supports_flash_attn
        for layer in filter(_calls_the_interface, part.modules()):
            vars(layer).setdefault(KNOWS_CAUSALITY, knows)
    by_config = defaultdict(list)
    for layer in layers:
        if hasattr(layer, "config"):
            by_config[id(layer.config)].append(layer)
    for own in by_config.values():
        if own[0].config._attn_implementation == NAME and all(map(_takes_offsets, own)):
            own[0].config._attn_implementation_internal = NAME_FOR_OFFSETS
    if not layers and _has_attention(model) and not _is_part_of_a_model_being_built(model):
        warnings.warn(
            f"cute_attn: {type(model).__name__} computes attention itself, so our kernels are not "
            "used; its results are those of eager attention",
            stacklevel=3,
        )


@functools.cache
def _names_used_by(kind: type) -> frozenset[str]:
    methods = (
        inspect.unwrap(x)
        for base in kind.__mro__
        for x in vars(base).values()
        if inspect.isfunction(x)
    )
    return frozenset(name for x in methods if inspect.isfunction(x) for name in x.__code__.co_names)


def _calls_the_interface(part: Any) -> bool:
    is_model = hasattr(part, "set_attn_implementation")  # Its base class names the interface too.
    return not is_model and "ALL_ATTENTION_FUNCTIONS" in _names_used_by(part.__class__)


def _takes_offsets(layer: Any) -> bool:
    return (
        "is_flash_attention_requested" in _names_used_by(layer.__class__)
        and "cu_seqlens" in inspect.signature(type(layer).forward).parameters
    )


def _has_attention(model: Any) -> bool:
    return any(word in type(x).__name__ for x in model.modules() for word in ("Attention", "Attn"))


def _is_part_of_a_model_being_built(model: Any) -> bool:
    """The whole model then has the last word, so that it warns once or not at all."""
    from transformers import PreTrainedModel

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and owner is not model:
            return True
    return False
