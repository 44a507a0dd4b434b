"""Compares architectures of transformers on cute_attn with their eager attention.

`python tests/architectures.py` runs them all; it also takes model types, `--device` and `--jobs`.
"""

import argparse
import collections
import contextlib
import functools
import inspect
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed

import tiny_inputs
import tiny_models
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

import cute_attn
from cute_attn._ops import supervision

ON_OURS = "equals eager, on our kernels"
ON_ITS_OWN = "equals eager, computes attention itself and warns"
NO_ATTENTION = "equals eager, and calls no attention function"
REFUSED = "refused by name"
NOT_BUILT = "could not be built tiny, or run on eager"
AS_SDPA = "differs from eager just as transformers' own SDPA does"
UNSTABLE = "cannot be judged: one rounding of its weights moves eager's own results as far"
WRONG = "WRONG"

# A decoder that could see the future, or padding, is off by a hundred times as much.
SHARE = 1e-3


def _floats(output):
    if isinstance(output, dict):  # Some models return the attention weights unasked.
        output = [x for name, x in output.items() if not name.endswith("attentions")]
    leaves = tree_leaves(output)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _copied(inputs, model):
    """Some models write to their inputs."""
    return tree_map_only(torch.Tensor, lambda x: x.to(model.device, copy=True), inputs)


def _forward(inputs, tokens_only=False):
    """What a model makes of padding is not defined, so those tokens' results are left out."""

    def run(model):
        results, mask = _floats(model(**_copied(inputs, model))), inputs.get("attention_mask")
        of_tokens = [x for x in results if mask is not None and x.shape[:2] == mask.shape]
        others = [x for x in results if not any(x is y for y in of_tokens)]
        return [x[mask.bool()] for x in of_tokens] + ([] if tokens_only else others)

    return run


def _generate(inputs, **options):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    options |= {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return lambda model: list(model.generate(**_copied(inputs, model), **options).logits)


def _scenarios(model, inputs):
    parameters = inspect.signature(model.forward).parameters
    bare = {name: x for name, x in inputs.items() if not name.endswith("_mask")}
    left = {name: x.flip(-1) if name.endswith("_mask") else x for name, x in inputs.items()}
    yield "unpadded", _forward(bare)
    if len(bare) < len(inputs):
        yield "padded on the right", _forward(inputs)
    if "input_ids" in inputs:
        # A pooled result may be read from the first token, which is padding here.
        yield "padded on the left", _forward(left, tokens_only=True)
    if (
        "input_ids" in inputs
        and {"position_ids", "use_cache"} <= parameters.keys()
        and model.can_generate()
    ):
        positions = torch.cat([torch.arange(n) for n in (13, 1, 10)])
        packed = {"position_ids": positions.expand(tiny_inputs.BATCH, -1), "use_cache": False}
        yield "packed", _forward(bare | packed)
    if "logits_to_keep" in parameters:
        yield "last logits", _forward(bare | {"logits_to_keep": 4})
    if model.can_generate():
        padded = left if "input_ids" in inputs else inputs
        yield "generate", _generate(bare)
        yield "generate, padded", _generate(padded)
        yield "generate, static cache", _generate(bare, cache_implementation="static")


def _run(scenario, model):
    torch.manual_seed(0)
    with torch.no_grad():
        return scenario(model)


def _expectations(model):
    """Each scenario that eager attention runs, with its results, on the first inputs that work."""
    for inputs in tiny_inputs.candidates(model):
        try:
            _run(_forward(inputs), model)
        except Exception:
            continue
        for name, scenario in _scenarios(model, inputs):
            with contextlib.suppress(Exception):
                expected = _run(scenario, model)
                if expected and not any(x.isnan().any() for x in expected):
                    yield name, scenario, expected
        return


def _parts(model, towers_only):
    """The models within. Text does not reach the towers, and no guess may suit the whole."""
    for path, part in model.named_modules():
        if isinstance(part, transformers.PreTrainedModel) and part not in (model, model.base_model):
            takes_text = "input_ids" in inspect.signature(part.forward).parameters
            yield from [] if takes_text and towers_only else [path]


def _on_eager(kind, fields):
    """A tiny config, and (part, scenario's name, scenario, results) for all that runs on it.

    The guesses are tried on the CPU, because on a GPU a bad index would end the process.
    """
    best = None, []
    for rules in tiny_models.ATTEMPTS:
        with contextlib.suppress(Exception):
            config = tiny_models.tiny_config(kind, rules, **fields)
            model = tiny_models.build(kind, config, "eager", "cpu")
            cases = [("", *x) for x in _expectations(model)]
            is_whole = bool(cases)
            for path in _parts(model, is_whole) if model.can_generate() or not is_whole else ():
                cases += [(path, *x) for x in _expectations(model.get_submodule(path))]
            if is_whole:
                return config, cases
            best = best if best[1] else (config, cases)
    return best


def _distance(found, expected):
    if [x.shape for x in found] != [x.shape for x in expected]:
        return torch.inf
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if b.isfinite().any()]
    errors = [
        (a - b).where(a != b, 0).abs().max() / (b[b.isfinite()].abs().max() + 1e-6)
        for a, b in pairs
    ]
    return torch.stack(errors).max().item()


def _why_it_differs(build, scenario, expected, found):
    """The verdict on results that are not eager's. build(implementation) makes the model."""
    with contextlib.suppress(ValueError):  # Not every model has this implementation.
        if _distance(found, _run(scenario, build("sdpa"))) <= SHARE:
            return AS_SDPA
    # A model that ranks or quantises its activations may turn one rounding into any difference.
    for seed in range(8):
        nudged, generator = build("eager"), torch.Generator().manual_seed(seed)
        for weight in (x.data for x in nudged.parameters() if x.is_floating_point()):
            weight *= 1 + 2**-22 * torch.randn(weight.shape, generator=generator).to(weight)
        if _distance(_run(scenario, nudged), expected) > _distance(found, expected) / 10:
            return UNSTABLE
    return WRONG


def _part_of(kind, config, path, device, implementation):
    return tiny_models.build(kind, config, implementation, device).get_submodule(path)


def compare(name, device="cpu", **fields):
    """One of the verdicts above, and what it rests on. `fields` go into the config."""
    cute_attn.integrations.transformers.register()
    if name.endswith("/decoder"):
        fields["is_decoder"] = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kind = getattr(transformers, tiny_models.architectures()[name], None)
        config, cases = _on_eager(kind, fields)
        if not cases:
            return NOT_BUILT, ""
        if device != "cpu":
            eager = tiny_models.build(kind, config, "eager", device)
            cases = [(*x[:3], _run(x[2], eager.get_submodule(x[0]))) for x in cases]
        before, where, difference = supervision.calls, "building", None
        try:
            model = tiny_models.build(kind, config, "cute_attn", device)
            for path, label, scenario, expected in cases:
                where = f"{path} {label}".strip()
                found = _run(scenario, model.get_submodule(path))
                if not (distance := _distance(found, expected)) <= SHARE:
                    build = functools.partial(_part_of, kind, config, path, device)
                    verdict = _why_it_differs(build, scenario, expected, found)
                    difference = verdict, f"{where}: off by {distance:.1e} of the largest value"
                    if verdict == WRONG:
                        break
        except cute_attn.UnsupportedError as error:
            return REFUSED, str(error)
        except Exception as error:
            return WRONG, f"{where}: {error!r:.300}"
    if difference:
        return difference
    said = sum("our kernels are not used" in str(x.message) for x in caught)
    served = supervision.calls != before
    if said > (not served):
        return WRONG, f"it warned {said} times, and {'did' if served else 'did not'} run on us"
    verdict = ON_OURS if served else ON_ITS_OWN if said else NO_ATTENTION
    return verdict, ", ".join(f"{path} {label}".strip() for path, label, *_ in cases)


def _prepare_worker():
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(tiny_models.architectures()))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    counts = collections.Counter()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, _prepare_worker) as pool:
        names = {pool.submit(compare, name, options.device): name for name in options.names}
        for done in as_completed(names):
            failure = done.exception()  # `compare` catches all that our side raises.
            verdict, grounds = (NOT_BUILT, f"{failure!r:.200}") if failure else done.result()
            counts[verdict] += 1
            print(f"{names[done]}: {verdict}: {grounds}", flush=True)
    print(f"\ntransformers {transformers.__version__}, on {options.device}")
    for verdict, count in counts.most_common():
        print(f"{count:5} {verdict}")
    return int(WRONG in counts)


if __name__ == "__main__":
    sys.exit(main())
