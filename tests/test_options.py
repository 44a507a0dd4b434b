"""The options beyond torch's, `merge` and `explain`."""

import pytest
import torch
from support import (
    HALVES,
    assert_accurate,
    assert_near_exact,
    named_results,
    operands,
    ours,
    patchy_mask,
)

import cute_attn
from cute_attn import accuracy

ALIGNS = ["top_left", "bottom_right"]
LENGTHS = [(400, 400), (130, 700), (700, 130)]


def test_the_oracle_follows_the_formula():
    query, key, value = operands("cpu", 1, 1, 2, 4, 5, dtype=torch.float64)
    slope, sink = torch.tensor([0.3]), torch.tensor([0.7]).double()
    options = {"window": (1, 0), "softcap": 2.0, "alibi_slopes": slope, "sinks": sink}
    out, lse = accuracy.unfused(
        query, key, value, causal_align="bottom_right", return_lse=True, **options
    )
    # Query 0 is on key 3, and sees keys 2 and 3.
    capped = 2 * (key[0, 0, 2:4] @ query[0, 0, 0] / 2 / 2).tanh()
    logits = torch.cat([capped - slope * torch.tensor([1, 0]), sink])
    torch.testing.assert_close(out[0, 0, 0], logits.softmax(0)[:2] @ value[0, 0, 2:4])
    torch.testing.assert_close(lse[0, 0, 0], logits.logsumexp(0))


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("align", ALIGNS)
@pytest.mark.parametrize(
    "window", [(None, 0), (0, 0), (150, 0), (33, 170), (10, None), (2**40, 2**40)], ids=str
)
def test_window(device, lengths, align, window):
    inputs = operands(device, 1, 2, lengths[0], 64, lengths[1])
    assert_accurate(inputs, window=window, causal_align=align, with_lse=True)


def test_tiles_outside_the_window_are_not_read(gpu):
    inputs = operands(gpu, 1, 2, 100, 64, 3000)
    options = {"window": (500, None), "is_causal": True, "causal_align": "bottom_right"}
    expected = cute_attn.sdpa(*inputs, **options)
    inputs[2][:, :, :2000] = torch.nan
    assert cute_attn.sdpa(*inputs, **options).equal(expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("cap", [0.5, 50.0])
def test_softcap(device, dtype, cap):
    assert_accurate(
        operands(device, 2, 2, 300, 128, dtype=dtype), softcap=cap, scale=0.3, is_causal=True
    )


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("align", ALIGNS)
@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_alibi(device, lengths, align, shape):
    inputs = operands(device, 2, 4, lengths[0], 32, lengths[1], dtype=torch.float16)
    assert_accurate(inputs, alibi_slopes=torch.rand(shape, device=device) / 4, causal_align=align)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sinks(device, dtype):
    sinks = torch.tensor(
        [-torch.inf, -400, 0, 3, 9, 400], device=device, dtype=dtype
    ).requires_grad_()
    inputs = operands(device, 2, 6, 300, 64, 200, kv_heads=2)
    options = {"is_causal": True, "causal_align": "bottom_right", "enable_gqa": True}
    assert_accurate(inputs, sinks=sinks, **options)
    assert_accurate(inputs, sinks=sinks, with_lse=True, **options)


def test_lse_is_fp32_and_finer_than_the_inputs(device):
    inputs = operands(device, 2, 2, 200, 64)
    lse = cute_attn.sdpa(*inputs, return_lse=True)[1]
    exact = (inputs[0].double() @ inputs[1].double().mT / 8).logsumexp(-1)
    torch.testing.assert_close(lse, exact.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 192, 256, 320])
@pytest.mark.parametrize("mask", [None, "bool", "bias"])
def test_determinism(gpu, dim, mask):
    inputs = operands(gpu, 2, 8, 2048, dim, kv_heads=2)
    options = {"is_causal": True, "enable_gqa": True, "deterministic": True}
    if mask == "bool":
        options["attn_mask"] = patchy_mask((2, 8, 2048, 2048), gpu)
    if mask == "bias":
        options["attn_mask"] = torch.randn(8, 1, 2048, device=gpu, requires_grad=True)
    first = ours(inputs, inputs[0], **options)
    for _ in range(7):
        assert all(map(torch.equal, ours(inputs, inputs[0], **options), first))


def test_determinism_follows_torch(gpu):
    inputs = operands(gpu, 2, 8, 2048, 128)
    # `ours` runs under torch.use_deterministic_algorithms.
    found = ours(inputs, inputs[0], deterministic=None)
    assert all(map(torch.equal, found, ours(inputs, inputs[0], deterministic=True)))


def in_parts(query, key, value, return_lse=False, attn_mask=None, deterministic=None):
    cuts = [70, 71, 200]
    parts = zip(
        *(x.tensor_split(cuts, dim) for x, dim in [(key, 2), (value, 2), (attn_mask, 1)]),
        strict=True,
    )
    outs, lses = zip(
        *(cute_attn.sdpa(query, *part, return_lse=True) for part in parts), strict=True
    )
    return cute_attn.merge(outs, lses)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_merge_equals_the_whole(device, dtype):
    inputs = operands(device, 2, 3, 150, 200, 300, dtype=dtype)
    mask = torch.rand(150, 300, device=device) < 0.5
    mask[:20], mask[20:50, :200] = False, False
    options = {"attn_mask": mask, "grad_lse": torch.randn(2, 3, 150, device=device)}
    found, exact, baseline = (
        accuracy.results(attention, inputs, inputs[0], precision, **options)
        for attention, precision in [
            (in_parts, dtype),
            (accuracy.unfused, torch.float64),
            (accuracy.unfused, dtype),
        ]
    )
    assert_near_exact(found, exact, baseline)


def test_merge_of_many_parts(device):
    outs = torch.randn(40, 5, 7, 9, device=device, requires_grad=True)
    lses = (1000 + 3 * torch.randn(40, 5, 7, device=device)).requires_grad_()
    exact = (lses.double().softmax(0)[..., None] * outs).sum(0), lses.double().logsumexp(0)
    found = cute_attn.merge(outs, lses)
    torch.testing.assert_close(found, exact, check_dtype=False, atol=1e-5, rtol=1e-6)
    grads = [
        torch.autograd.grad(out.square().sum() + lse.sum(), [outs, lses])
        for out, lse in (found, exact)
    ]
    torch.testing.assert_close(*grads)


def test_merge_ignores_a_part_with_no_keys(device):
    out, lse = torch.randn(4, 8, device=device), torch.randn(4, device=device)
    found = cute_attn.merge([out * torch.nan, out], [lse - torch.inf, lse])
    assert found[0].equal(out) and found[1].equal(lse)


def test_merge_refuses_mismatches():
    out, lse = torch.randn(4, 8), torch.randn(4)
    with pytest.raises(ValueError, match="2 outputs and 1 LSEs"):
        cute_attn.merge([out, out], [lse])
    with pytest.raises(ValueError, match=r"need LSEs of \(4,\)"):
        cute_attn.merge([out], [lse[:3]])
    with pytest.raises(ValueError, match="outs differ"):
        cute_attn.merge([out, out.half()], [lse, lse])


def test_explain_on_the_cpu(capsys):
    state = torch.get_rng_state()
    plan = cute_attn.explain(*operands("cpu", 0, 2, 8, 8), dropout_p=0.5)
    assert plan.forward is None and "plain PyTorch" in capsys.readouterr().out
    assert torch.get_rng_state().equal(state)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["auto", "sm80", pytest.param("sm90", marks=pytest.mark.hopper)])
def test_explain_names_the_kernels_that_run(capsys, kernel):
    query, key, value = operands("cuda", 2, 4, 1000, 64)
    inputs = [query, key.mT.contiguous().mT, value]
    options = {"attn_mask": torch.randn(1000, 1000).cuda().requires_grad_(), "kernel": kernel}
    plan = cute_attn.explain(*inputs, **options)
    assert plan.forward.kernel in capsys.readouterr().out and plan.copies == ("key",)
    assert plan.backward.workspace_bytes >= 2 * query.nbytes
    assert kernel == "auto" or plan.forward.kernel[:4] == plan.backward.kernel[:4] == kernel
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        named_results(inputs, query, **options)
    ran = {event.name for event in profile.events()}
    for launch in (plan.forward, plan.backward, plan.mask_gradient):
        assert f"cute_attn_{launch.kernel}_bf16" in ran
