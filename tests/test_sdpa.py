"""torch's meaning of each argument, on the CPU and on the GPU."""

import pytest
import torch
import torch.nn.functional as F
from support import HALVES, assert_accurate, named_results, operands, ours
from torch.nn.attention import SDPBackend, sdpa_kernel

import cute_attn
from cute_attn import accuracy

OPTIONS = [{}, {"is_causal": True}, {"scale": 0.3}]


@pytest.mark.parametrize("attention", [cute_attn.sdpa, accuracy.unfused], ids=["ours", "oracle"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("lengths", [(9, 9), (5, 12), (12, 5)])
def test_float64_equals_torchs_math(attention, options, lengths):
    inputs = operands("cpu", 2, 4, lengths[0], 6, lengths[1], 3, 2, torch.float64)
    grad_out = torch.randn(2, 4, lengths[0], 3, dtype=torch.float64)
    options = options | {"enable_gqa": True}
    with sdpa_kernel(SDPBackend.MATH):
        expected = accuracy.results(F.scaled_dot_product_attention, inputs, grad_out, **options)
    found = accuracy.results(attention, inputs, grad_out, **options)
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=1e-12)


@pytest.mark.parametrize("attention", [cute_attn.sdpa, accuracy.unfused], ids=["ours", "oracle"])
def test_float64_masks_equal_torchs_math(attention):
    inputs = operands("cpu", 2, 4, 7, 6, 9, dtype=torch.float64)
    visible = torch.rand(2, 1, 7, 9) < 0.5
    visible[:, :, 3] = False
    for mask in (visible, torch.randn(4, 1, 9, dtype=torch.float64, requires_grad=True)):
        with sdpa_kernel(SDPBackend.MATH):
            expected = accuracy.results(
                F.scaled_dot_product_attention, inputs, inputs[0], attn_mask=mask
            )
        found = accuracy.results(attention, inputs, inputs[0], attn_mask=mask)
        torch.testing.assert_close(found, expected, atol=1e-12, rtol=1e-12)


def test_autocast(device):
    inputs = operands(device, 1, 2, 50, 32, dtype=torch.float32)
    inputs[1] = inputs[1].half()
    bias = torch.randn(50, 50, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = ours(inputs, inputs[0], attn_mask=bias)
    expected = ours([x.bfloat16() for x in inputs], inputs[0], attn_mask=bias.bfloat16())
    assert [x.dtype for x in found] == [torch.bfloat16, torch.float32, torch.float16, torch.float32]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=2**-7, check_dtype=False)


def test_autocast_leaves_float64():
    with torch.autocast("cpu", torch.bfloat16):
        assert (
            cute_attn.sdpa(*operands("cpu", 1, 1, 4, 8, dtype=torch.float64)).dtype == torch.float64
        )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(device, dtype, options):
    assert_accurate(operands(device, 2, 3, 150, 64, 201, dtype=dtype), **options)


@pytest.mark.parametrize("heads", [(8, 2, 2), (6, 1, 1), (6, 2, 3), (4, 4, 1)], ids=str)
def test_grouped_heads(device, heads):
    inputs = [torch.randn(2, count, 140, 32, device=device).bfloat16() for count in heads]
    assert_accurate(inputs, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(3,), (3,), (3,)],
        [(2, 3, 2), (2, 3, 2), (2, 3, 2)],
        [(2, 3), (1, 3), (1, 3)],
        [(2, 3), (2, 1), (2, 1)],
        [(1, 1), (2, 3), (2, 3)],
        [(2, 3), (), (3,)],
        [(3,), (2, 1, 1), (4, 3)],
        [(1,), (1,), (2, 3)],
    ],
    ids=str,
)
def test_ranks_and_broadcasting(device, leading):
    sizes = zip(leading, [(20, 16), (30, 16), (30, 8)], strict=True)
    assert_accurate([torch.randn(*a, *b, device=device).half() for a, b in sizes])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
@pytest.mark.parametrize("dim", [64, 20])
def test_results_are_laid_out_like_their_inputs(device, order, dim):
    inputs = [
        torch.empty_permuted(x.shape, order, dtype=x.dtype, device=device).copy_(x)
        for x in operands(device, 2, 3, 130, dim)
    ]
    for result in assert_accurate(inputs, is_causal=True):
        assert result.stride() == inputs[0].stride()


def test_head_dim_is_not_contiguous(device):
    assert_accurate([x.mT.contiguous().mT for x in operands(device, 1, 2, 72, 32)])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_inference_equals_training(device, options):
    inputs = operands(device, 2, 4, 100, 64, kv_heads=2)
    expected = ours(inputs, inputs[0], enable_gqa=True, **options)[0]
    assert cute_attn.sdpa(*inputs, enable_gqa=True, **options).equal(expected)
    with torch.inference_mode():
        assert cute_attn.sdpa(*inputs, enable_gqa=True, window=(999, None), **options).equal(
            expected
        )


def test_inputs_are_left_alone(device):
    inputs = operands(device, 1, 2, 100, 64)
    copies = [x.clone() for x in inputs]
    ours(inputs, inputs[0])
    assert all(map(torch.equal, inputs, copies))


def test_a_model_learns(device):
    """Copying the previous token's value needs attention, and gradients through it."""
    values = torch.randn(8, 1, 16, 16, device=device).bfloat16()
    query, key = (torch.nn.Parameter(0.1 * torch.randn(16, 16, device=device)) for _ in range(2))
    optimizer = torch.optim.Adam([query, key], lr=0.1)
    for _ in range(80):
        out = cute_attn.sdpa(query.bfloat16(), key.bfloat16(), values, is_causal=True)
        loss = F.mse_loss(out[:, :, 1:].float(), values[:, :, :-1].float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss.item() < 0.01


def test_the_accuracy_rule_rejects_wrong_results():
    inputs = operands("cpu", 1, 2, 100, 64)
    exact = accuracy.results(accuracy.unfused, inputs, inputs[0], torch.float64)
    baseline = accuracy.results(accuracy.unfused, inputs, inputs[0])
    off_by_a_tenth = named_results(inputs, inputs[0], scale=1.1 / 8)
    assert not any(error.ok for error in accuracy.errors(off_by_a_tenth, exact, baseline))
    not_a_number = {name: result * torch.nan for name, result in baseline.items()}
    assert not any(error.ok for error in accuracy.errors(not_a_number, exact, baseline))


def test_cpu_products_are_rounded_once():
    terms = torch.tensor([2.0**30, *[1.0] * 62, -(2.0**30)]).expand(1, 1, 64, 64)
    ones = torch.ones(1, 1, 64, 64)
    out, lse = cute_attn.sdpa(terms, ones, terms.mT, scale=1 / 62, return_lse=True)
    torch.testing.assert_close(lse, 1 + torch.full_like(lse, 64).log())
    torch.testing.assert_close(out, torch.full_like(out, 62 / 64))
