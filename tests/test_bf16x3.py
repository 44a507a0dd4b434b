"""The fused fp32 kernels, which take any magnitudes, and stand by for the unfused ones."""

import pytest
import torch
from support import assert_accurate, assert_within_rule, named_results, operands, peaked, references

import cute_attn
from cute_attn import accuracy, library

pytestmark = pytest.mark.gpu


def floats(*sizes, **keywords):
    return operands("cuda", *sizes, dtype=torch.float32, **keywords)


@pytest.fixture
def fused():
    with library.restricted("_fp32_"):
        yield


def one_large(tensors):
    tensors[0][-1, -1, -1, 3] = 1000


def one_tiny(tensors):
    tensors[0][-1, -1, -1, 3] = 1e-13


def gelu(tensors):
    tensors[2] = torch.nn.functional.gelu(4 * tensors[2])


def unlike_rows(tensors):
    tensors[3][:, :, 1:] *= 1e-9


def late_outlier(tensors):
    tensors[2][-1, -1, -1, 3] = 1e7


def unlike_columns(tensors):
    tensors[0][..., 3] *= 2.0**40
    tensors[1][..., 3] /= 2.0**40


@pytest.mark.parametrize(
    "change", [one_large, one_tiny, gelu, unlike_rows, late_outlier, unlike_columns]
)
@pytest.mark.parametrize("way", ["_fp32_", ""], ids=["fused", "standing-by"])
def test_real_magnitudes(way, change):
    tensors = [*floats(2, 8, 2048, 128), torch.randn(2, 8, 2048, 128, device="cuda")]
    change(tensors)
    *inputs, grad_out = tensors
    with library.restricted(way, scratch_kib=64 << 10):
        if not way and torch.cuda.get_device_capability() == (9, 0):
            plan = cute_attn.explain(*(x.detach().requires_grad_() for x in inputs))
            assert "unfused" in plan.backward.kernel and plan.backward.splits > 1
        found = named_results(inputs, grad_out)
    misses = []
    for batch in (slice(1), slice(1, 2)):
        part = {name: x[batch] for name, x in found.items()}
        judges = references([x[batch] for x in inputs], grad_out[batch])
        misses += [x for x in accuracy.errors(part, *judges) if not x.ok]
    # The small rows of dQ are as accurate, for their size, as the large one.
    rest = {"out": found["out"], "dQ": found["dQ"] * (1e9 if change is unlike_rows else 1)}
    rest = {name: x[:1, :2, 1:] for name, x in rest.items()}
    seed = grad_out[:1, :2, 1:] * (1e9 if change is unlike_rows else 1)
    query, key, value = (x[:1, :2] for x in inputs)
    exact = named_results([x.cpu().double() for x in (query[:, :, 1:], key, value)], seed.cpu())
    for name, x in rest.items():
        assert (x.cpu() - exact[name]).abs().max() < 1e-5 * exact[name].abs().max()
    assert not misses


@pytest.mark.parametrize("head", [0, 5, 15])
@pytest.mark.parametrize("dim", [128, 160, 200])
def test_the_stand_by_takes_over_from_any_head(head, dim):
    inputs = floats(2, 8, 2048, dim, kv_heads=2)
    inputs[0][head // 8, head % 8, 7, 3] = 1e4
    inputs[1][..., 3] *= 1e-4
    with library.restricted("unfused|_fp32_", scratch_kib=64 << 10):
        if torch.cuda.get_device_capability() == (9, 0):
            plan = cute_attn.explain(
                *(x.detach().requires_grad_() for x in inputs), enable_gqa=True
            )
            assert "unfused" in plan.forward.kernel and plan.forward.splits > 2
        assert_accurate(inputs, enable_gqa=True)


@pytest.mark.parametrize(
    "dim", [24, 64, 128, *(pytest.param(x, marks=pytest.mark.hopper) for x in (160, 200))]
)
def test_a_key_with_all_the_weight_gives_its_value_and_no_gradient(fused, dim):
    inputs = peaked(floats(2, 8, 100, dim), 300)
    found = named_results(inputs, torch.randn_like(inputs[0]))
    assert found["out"].equal(inputs[2])
    assert found["dQ"].abs().max() < 1e-9 and found["dK"].abs().max() < 1e-9


def test_no_drift_over_a_long_sum(fused):
    inputs = floats(1, 1, 8192, 64)
    assert_accurate(inputs)
    inputs[2] += 3  # Truncation would show most in an output whose sum keeps its sign.
    assert_within_rule({"out": cute_attn.sdpa(*inputs)}, inputs, None)


def test_values_near_the_largest_float(fused):
    query, key, value = floats(1, 2, 40, 32)
    value[:, :, 7] = torch.finfo(value.dtype).max
    assert cute_attn.sdpa(query, key, value).isfinite().all()


def test_a_narrow_window_is_fused():
    inputs = [x.requires_grad_() for x in floats(1, 8, 32768, 64)]
    assert "unfused" not in cute_attn.explain(*inputs, window=(256, 0)).backward.kernel
