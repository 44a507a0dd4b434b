"""Dropout's seed, of which the forward and the backward must get the same.

Under `activation_memory_budget`, torch.compile recomputes cheap ops in the backward, random ones
included, and does not restore the generator for them.
"""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from cute_attn._torch import aot_config


def _drawn(like: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (1,), device=like.device)


def draw(like: Tensor) -> Tensor:
    """It is drawn on the device, so that it follows torch's generator through CUDA graphs."""
    if torch.compiler.is_dynamo_compiling() and aot_config.activation_memory_budget == 0:
        # The compiler then keeps nothing but a graph's inputs, so the seed has to be one.
        seed: Tensor = torch.compiler.disable(_drawn)(like)
        return seed
    return _drawn(like)


def forbid_redrawing(index: int) -> None:
    """If a compiler has just traced one of our ops, makes it keep the op's argument `index`."""
    if (mode := get_proxy_mode()) is None:
        return
    nodes = reversed(mode.tracer.graph.nodes)
    call = next(x for x in nodes if getattr(x.target, "namespace", None) == "cute_attn")
    # A checkpoint has set its own policy, and restores the generator.
    call.args[index].meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
