"""Checks and times contestants on one workload."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from cute_attn import accuracy
from cute_attn.cli import steps
from cute_attn.cli.console import first_line
from cute_attn.cli.contestants import Entry
from cute_attn.cli.layouts import Attention, Excused
from cute_attn.cli.sample import Sample
from cute_attn.cli.timing import Call, Race, race
from cute_attn.cli.workloads import Inputs, Workload


@dataclass
class Outcome:
    errors: list[accuracy.Error] = field(default_factory=list)
    microseconds: dict[str, float] = field(default_factory=dict)  # By direction.
    refusal: str | None = None

    @property
    def wrong(self) -> bool:
        return not all(error.ok for error in self.errors)


@contextmanager
def settings_of(workload: Workload) -> Iterator[None]:
    """Asks for determinism as a user would, less the filling of new tensors that goes with it."""
    torch.use_deterministic_algorithms(workload.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]


def inputs_of(workload: Workload, device: str) -> Inputs:
    return steps.inputs(workload, device) if workload.step_lengths else workload.inputs(device)


def calls_of(attention: Attention, inputs: Inputs) -> dict[str, Call]:
    """The forward, and the backward on a kept graph if the inputs need gradients."""

    def forward() -> Tensor:
        return attention(*inputs.leaves, **inputs.options)

    if not inputs.query.requires_grad:
        return {"forward": forward}
    out = forward()
    leaves = inputs.leaves + [inputs.options[name] for name in accuracy.learned(inputs.options)]
    return {
        "forward": forward,
        "backward": lambda: torch.autograd.grad(out, leaves, inputs.grad_out, retain_graph=True),
    } | (_derivative_calls(attention, inputs) if inputs.direction else {})


def _derivative_calls(attention: Attention, inputs: Inputs) -> dict[str, Call]:
    attention = partial(attention, **inputs.options)
    primals = tuple(inputs.for_inference().leaves)
    seed = inputs.grad_out.detach().requires_grad_()

    def second() -> object:
        out = attention(*inputs.leaves)
        grads = torch.autograd.grad(out, inputs.leaves, seed, create_graph=True)
        return torch.autograd.grad(grads, [*inputs.leaves, seed], inputs.direction)

    return {
        "tangent": lambda: torch.func.jvp(attention, primals, inputs.direction),
        "second": second,
    }


# A busy host may wake autograd's thread so late that the device would wait for it. And cuBLAS warns
# if it is the first to use the GPU on that thread.
def _on_this_thread() -> AbstractContextManager[None]:
    return torch.autograd.set_multithreading_enabled(False)


def measure(
    workload: Workload, entries: dict[str, Entry], device: str, race: Race = race
) -> dict[str, Outcome]:
    """Checks each contestant, then times those that ran and were right."""
    inputs = inputs_of(workload, device)
    outcomes = {name: Outcome() for name in entries}
    calls = {}
    with _on_this_thread():
        sample = (steps.Sample if workload.step_lengths else Sample)(workload, inputs)
    with _on_this_thread(), settings_of(workload), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch lists each back end that it passed over.
        for name, entry in entries.items():
            try:
                given = entry(workload)
                attention = given if isinstance(given, Excused) else Excused(given)
                own = inputs.for_inference() if attention.from_backward else inputs
                outcomes[name].errors = sample.judge(attention, own)
                if attention.from_accuracy or not outcomes[name].wrong:
                    calls[name] = calls_of(attention, own)
            except RuntimeError as error:
                outcomes[name].refusal = first_line(error)

        for direction in workload.passes:
            rivals = {name: x[direction] for name, x in calls.items() if direction in x}
            for name, microseconds in race(rivals, device).items():
                outcomes[name].microseconds[direction] = microseconds
    return outcomes
