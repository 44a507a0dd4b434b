"""Inputs for the tests, and the comparison with float64."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cute_attn
from cute_attn import SparseMask, accuracy, library

ROOT = Path(__file__).parent.parent
HALVES = [torch.float16, torch.bfloat16]
_BUILT = library.build_info()["variants"]
VARIANTS_OF_8_BITS = [x for x in _BUILT if x["arithmetic"] in library.ARITHMETICS_OF_8_BITS]
TANGENT_VARIANTS = [x for x in _BUILT if x["pass"].startswith("tangent")]
VARIANTS = [x for x in _BUILT if x not in VARIANTS_OF_8_BITS + TANGENT_VARIANTS]


def operands(
    device, batch, heads, queries, dim, keys=None, dim_v=None, kv_heads=None, dtype=torch.bfloat16
):
    keys = queries if keys is None else keys
    kv_heads, dim_v = kv_heads or heads, dim_v or dim
    shapes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, dim_v)]
    return [torch.randn(batch, *shape, device=device, dtype=dtype) for shape in shapes]


def peaked(inputs, score):
    """Each query gets this score from one key, which it sees under a causal mask too."""
    query, key, value = inputs
    key = torch.nn.functional.normalize(key, dim=-1) * key.shape[3] ** 0.5
    own = torch.arange(query.shape[2], device=key.device) % key.shape[2]
    matches = key[:, :, own].repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    return [matches * (score / key.shape[3] ** 0.5), key, value]


def sink_like(inputs, score):
    """All queries get about this score from the first key, as in a trained language model."""
    query, key, value = (x.clone() for x in inputs)
    query[..., :4] += 8
    key[..., :4] = 0
    key[:, :, 0, :4] = score * key.shape[3] ** 0.5 / 32
    return [query, key, value]


def has_fast_fp64():
    return torch.cuda.get_device_capability() in [(8, 0), (9, 0), (10, 0)]


def required_options(variant, inputs):
    """Those without which the variant serves no call."""
    by_feature = {
        "only_invariant": {"batch_invariant": True},
        "only_dropout": {"dropout_p": 0.2},
        "only_softcap": {"softcap": 30.0},
        "only_alibi": {
            "alibi_slopes": torch.logspace(-1, -3, inputs[0].shape[1]).to(inputs[0].device)
        },
    }
    return next((by_feature[x] for x in variant["features"] if x in by_feature), {})


def only(variant, **limits):
    """Restricts the variant's pass to it, and leaves the other passes free."""
    card = torch.cuda.get_device_properties()
    if variant["shared_bytes"] > card.shared_memory_per_block_optin or (
        variant["family"] == "sm90" and card.major != 9
    ):
        pytest.skip("this card cannot run the variant")

    def goes_with_it(other):
        if variant["arithmetic"] == "split":  # Its backward needs the forward's scores to the bit.
            return other["arithmetic"] == "split" and other["family"] == variant["family"]
        is_free = variant["pass"] != "mask_gradient" and variant["arithmetic"] != "bf16x3"
        return is_free or other["arithmetic"] == variant["arithmetic"]

    others = [x for x in VARIANTS if x["pass"] != variant["pass"] and goes_with_it(x)]
    return library.restricted("|".join(f"^{x['name']}$" for x in [variant, *others]), **limits)


@contextmanager
def costs(**constants):
    """Plans use these values for some constants of the cost model."""
    before = library.build_info()["cost_model"]
    try:
        for name, value in constants.items():
            torch.ops.cute_attn.set_cost(name, value)
        yield
    finally:
        for name in constants:
            torch.ops.cute_attn.set_cost(name, before[name])


@contextmanager
def new_memory_is_nan():
    """Fresh memory is often zero, which hides what a kernel never wrote."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # Makes torch.empty fill with NaN.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def named_results(inputs, grad_out, deterministic=False, **options):
    with new_memory_is_nan():
        return accuracy.results(
            cute_attn.sdpa, inputs, grad_out, deterministic=deterministic, **options
        )


def ours(inputs, grad_out, **options):
    return list(named_results(inputs, grad_out, **options).values())


def dropout_gains(inputs, p, seed, **options):
    """What dropout multiplies the weights of these inputs by: V = identity shows it."""
    query, key, value = map(torch.zeros_like, inputs)
    keys, dim_v = value.shape[2:]
    identity = torch.eye(keys, keys + -keys % dim_v).to(value)
    kept = []
    for columns in identity.split(dim_v, dim=1):
        torch.manual_seed(seed)
        kept.append(
            cute_attn.sdpa(
                query, key, columns.expand_as(value), None, p, enable_gqa=True, **options
            )
            > 0
        )
    return torch.cat(kept, dim=-1)[..., :keys].double() / (1 - p)


def references(inputs, grad_out, attention=accuracy.unfused, **options):
    """The exact results, and the baseline in the inputs' own dtype."""
    return [
        accuracy.results(attention, inputs, grad_out, dtype, **options)
        for dtype in (torch.float64, None)
    ]


def assert_near_exact(found, exact, baseline):
    wrong = [error for error in accuracy.errors(found, exact, baseline) if not error.ok]
    assert not wrong, f"{wrong} at {[tuple(x.shape) for x in found.values()]}"


def judged(
    inputs,
    grad_out=None,
    with_lse=False,
    dropout_p=0.0,
    deterministic=False,
    batch_invariant=False,
    sparse=None,
    **options,
):
    """Our output and gradients, the exact ones, and the baseline's.

    We take the `sparse` mask in place of the others' `attn_mask`.
    """
    shaped = accuracy.unfused(*inputs, **options).detach()
    grad_out = torch.randn_like(shaped) if grad_out is None else grad_out
    # With a mean of 0, its sum over a broadcast mask's rows would cancel to noise.
    options["grad_lse"] = 1 + torch.randn_like(shaped[..., 0]) if with_lse else None
    gains = None
    if dropout_p:
        seed = int(torch.randint(1 << 30, ()))
        gains = dropout_gains(inputs, dropout_p, seed, batch_invariant=batch_invariant)
        torch.manual_seed(seed)
    found = named_results(
        inputs,
        grad_out,
        deterministic,
        dropout_p=dropout_p,
        batch_invariant=batch_invariant,
        **(options if sparse is None else options | {"attn_mask": sparse}),
    )
    exact, baseline = references(inputs, grad_out, dropout_gains=gains, **options)
    assert all(found[name].dtype == baseline[name].dtype for name in found.keys() - {"lse"})
    return found, exact, baseline


def assert_accurate(*arguments, **options):
    """Checks the output and the gradients, and returns them."""
    found, exact, baseline = judged(*arguments, **options)
    assert_near_exact(found, exact, baseline)
    return list(found.values())


def assert_within_rule(found, inputs, grad_out, rows=None, **options):
    exact, baseline = (
        {name: x if rows is None else x[:, :, rows] for name, x in results.items()}
        for results in references(inputs, grad_out, **options)
    )
    assert_near_exact(found, exact, baseline)


def assert_same(found, expected):
    """Up to the order in which dQ was summed."""
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=2**-7)


def patchy_mask(shape, device):
    """A bool mask with empty, full and mixed tiles of every size."""
    coarse = torch.randint(
        3, (*shape[:-2], shape[-2] // 200 + 1, shape[-1] // 270 + 1), device=device
    )
    kinds = coarse.repeat_interleave(200, -2).repeat_interleave(270, -1)[
        ..., : shape[-2], : shape[-1]
    ]
    return torch.rand(shape, device=device) < kinds / 2


def random_blocks(device, leading, queries, keys, size):
    """The mask, and the dense one that it stands for."""
    keep = torch.rand(*leading, -(-queries // size[0]), -(-keys // size[1]), device=device) < 0.4
    dense = keep.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)
    return SparseMask.from_blocks(keep, size), dense[..., :queries, :keys]


def additive(mask, dtype):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)


@contextmanager
def calls_to_us():
    """Afterwards, the names of our ops that ran on real tensors, without their namespace."""
    calls = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield calls

    def is_outermost(event):
        parent = event.cpu_parent
        while (
            parent
            and not parent.name.startswith("cute_attn::")
            and "dynamo_timed" not in parent.name
        ):
            parent = parent.cpu_parent
        return parent is None

    ours = [event for event in profile.events() if event.name.startswith("cute_attn::")]
    calls += [event.name.removeprefix("cute_attn::") for event in ours if is_outermost(event)]
    calls[:] = [name.removeprefix("plain_") for name in calls if name != "describe_card"]


class Largest(TorchDispatchMode):
    """The sizes of the largest results of ops. It does not see inside our ops' CPU versions."""

    numel = 0
    allocated_bytes = 0  # Views do not count.
    storage_bytes = 0  # A view counts as all that it keeps alive.

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results = op(*arguments, **keywords or {})
        for x in filter(torch.is_tensor, tree_leaves(results)):
            self.numel = max(self.numel, x.numel())
            self.allocated_bytes = max(self.allocated_bytes, 0 if op.is_view else x.nbytes)
            self.storage_bytes = max(self.storage_bytes, x.untyped_storage().nbytes())
        return results


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def run_python(*arguments, prefix=(), **keywords):
    command = [*prefix, sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **keywords)
