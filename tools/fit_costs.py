"""Times every variant on calls drawn at random, and fits the cost model to this card.

It prints how far each choice was from the best variant, the constants of cost_model.def that bring
the choices closest, and the rates of variants.def that its long calls show.
"""

import argparse
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

import cute_attn
from cute_attn import library
from cute_attn._api.attention import bind
from cute_attn._api.options import Options
from cute_attn._call import Call, Sparsity
from cute_attn._ops import attention as ops
from cute_attn.cli import measure, sweep, timing
from cute_attn.cli.workloads import Workload

_DIRECTIONS = ("forward", "backward")
_FACTORS = (0.5, 0.7, 1.4, 2.0)
_LEAST_GAIN = 0.001  # A smaller one is noise.
_LONG_MICROSECONDS = 300  # In shorter calls, overheads hide a variant's rate.


@dataclass
class Case:
    name: str
    direction: str
    call: Call
    sparsity: Sparsity | None
    times: dict[str, float] = field(default_factory=dict)
    estimates: dict[str, float] = field(default_factory=dict)

    def planned(self) -> dict[str, Any]:
        passes = ops.explain(self.call, self.sparsity)["passes"]
        return dict(passes[_DIRECTIONS.index(self.direction)])

    def regret(self) -> float:
        """The chosen variant's time over the best one's."""
        worst = max(self.times.values())
        return self.times.get(self.planned()["name"], worst) / min(self.times.values())


def timed(workload: Workload) -> list[Case]:
    inputs = workload.inputs("cuda")
    options = {name: x for name, x in inputs.options.items() if name != "attn_mask"}
    mask = inputs.options.get("attn_mask")
    call, sparsity, _ = bind(inputs.query, inputs.key, inputs.value, mask, Options(**options))
    # Plans read only the sizes of Q, K and V, so these need keep no memory.
    query, key, value = (x.new_empty(()).expand(x.shape) for x in call[:3])
    call = call._replace(query=query, key=key, value=value, deterministic=workload.deterministic)

    variants, cases = library.build_info()["variants"], []
    for direction, run in measure.calls_of(cute_attn.sdpa, inputs).items():
        case = Case(str(workload), direction, call, sparsity)
        others = [x["name"] for x in variants if x["pass"] != direction]
        for name in (x["name"] for x in variants if x["pass"] == direction):
            with library.restricted("|".join(f"^{x}$" for x in [name, *others])):
                try:
                    case.estimates[name] = case.planned()["estimate"]
                except RuntimeError:  # The variant does not serve this call.
                    continue
        # A variant that is far behind by its estimate would only take time.
        for name, estimate in case.estimates.items():
            if estimate < 3 * min(case.estimates.values()) + 10:
                with library.restricted("|".join(f"^{x}$" for x in [name, *others])):
                    case.times |= timing.race({name: run}, "cuda")
        cases.append(case)
    return cases


def mean_regret(cases: list[Case]) -> float:
    return statistics.geometric_mean(case.regret() for case in cases)


def print_regrets(cases: list[Case]) -> None:
    for case in sorted(cases, key=Case.regret, reverse=True):
        best = min(case.times, key=case.times.__getitem__)
        print(f"{case.regret():.2f}  {case.name}: {case.planned()['name']}; best is {best}")
    print(f"{mean_regret(cases):.3f} on average")


def fit_constants(cases: list[Case]) -> None:
    """Changes one constant at a time, as long as that helps."""
    constants, least, improved = library.build_info()["cost_model"], mean_regret(cases), True
    while improved:
        improved = False
        for name in constants:
            for value in [constants[name] * factor for factor in _FACTORS]:
                torch.ops.cute_attn.set_cost(name, value)
                if (regret := mean_regret(cases)) < least - _LEAST_GAIN:
                    constants[name], least, improved = value, regret, True
                    print(f"CONSTANT({name}, {value:.3g}) brings the average to {regret:.3f}")
            torch.ops.cute_attn.set_cost(name, constants[name])


def print_rates(cases: list[Case]) -> None:
    ratios = defaultdict(list)
    for case in cases:
        for name, time in case.times.items():
            if time > _LONG_MICROSECONDS:
                ratios[name].append(case.estimates[name] / time)
    for variant in library.build_info()["variants"]:
        if found := ratios[variant["name"]]:
            rate = variant["tflops"] * statistics.median(found)
            print(f"{variant['name']}: {variant['tflops']} -> {rate:.0f}, from {len(found)} calls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = []
    with torch.autograd.set_multithreading_enabled(False):
        for workload in sweep.drawn(options.calls, options.seed):
            with measure.settings_of(workload):
                cases += timed(workload)
    print_regrets(cases)
    fit_constants(cases)
    print_rates(cases)


if __name__ == "__main__":
    main()
