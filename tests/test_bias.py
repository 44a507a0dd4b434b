"""`bias`, by itself and beside a mask."""

import pytest
import torch
from support import additive, assert_accurate, assert_same, operands, ours, patchy_mask, peaked
from torch.nn.attention.bias import causal_lower_right

import cute_attn
from cute_attn import accuracy

SCORES = (2, 3, 150, 290)


def learned(shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def test_by_itself_it_is_a_float_mask(device):
    inputs, bias = operands(device, *SCORES[:3], 32, SCORES[3]), learned(SCORES[1:], device)
    assert_same(ours(inputs, inputs[0], bias=bias), ours(inputs, inputs[0], attn_mask=bias))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["bool", "-inf", "min", "learned"])
@pytest.mark.parametrize(
    ("of_mask", "of_bias"),
    [
        ((2, 1, 1, 290), (1, 3, 150, 290)),
        ((150, 290), (2, 3, 1, 290)),
        (SCORES, (150, 290)),
        ((2, 1, 150, 290), SCORES),
    ],
    ids=str,
)
def test_each_broadcasts_by_itself(device, dtype, kind, of_mask, of_bias):
    mask = patchy_mask(of_mask, device)
    mask[..., 0] = True
    if kind != "bool":
        mask = additive(mask, torch.bfloat16)
    if kind == "min":
        mask = mask.clamp(min=torch.finfo(mask.dtype).min)
    if kind == "learned":
        mask = (mask + torch.randn_like(mask)).requires_grad_()
    inputs = operands(device, *SCORES[:3], 32, SCORES[3])
    assert_accurate(inputs, attn_mask=mask, bias=learned(of_bias, device, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
def test_triangle_attention(device, dtype, batch):
    n = 45
    inputs = [torch.randn(batch, n, n, 4, 32, device=device).to(dtype) for _ in range(3)]
    mask = torch.rand(batch, n, 1, 1, n, device=device) < 0.8
    mask[:, -3:] = False  # These rows are padding, and see no key.
    bias = learned((batch, n, n, 4), device, dtype).permute(0, 3, 1, 2)[:, None]
    out, *_ = assert_accurate([x.transpose(2, 3) for x in inputs], attn_mask=mask, bias=bias)
    assert not out[:, -3:].any()


@pytest.mark.parametrize(("batch", "is_copied"), [(2, False), (20, True)])
def test_odd_rows_are_padded_where_many_heads_share_them(gpu, batch, is_copied):
    inputs, bias = operands(gpu, batch, 2, 301, 32), learned((2, 301, 301), gpu)
    assert cute_attn.explain(*inputs, bias=bias).copies == ("bias",) * is_copied
    assert_accurate(inputs, bias=bias)
    assert_accurate(inputs, attn_mask=torch.rand(batch, 1, 1, 301, device=gpu) < 0.8, bias=bias)


def test_it_follows_the_softcap_on_peaked_rows(device):
    inputs = peaked(operands(device, 2, 4, 150, 64, kv_heads=2), 6)
    assert_accurate(
        inputs,
        attn_mask=torch.rand(2, 1, 1, 150, device=device) < 0.8,
        bias=learned((4, 150, 150), device),
        softcap=5.0,
        alibi_slopes=torch.rand(4, device=device) / 50,
        is_causal=True,
        enable_gqa=True,
        with_lse=True,
    )


def test_what_the_mask_hides_of_it_has_no_effect(device):
    inputs, bias = operands(device, 2, 3, 70, 32), learned((3, 70, 70), device)
    mask = torch.arange(70, device=device) < 50
    poisoned = bias.detach().masked_fill(~mask, torch.nan).requires_grad_()
    found = ours(inputs, inputs[0], attn_mask=mask, bias=poisoned)
    assert_same(found, ours(inputs, inputs[0], attn_mask=mask, bias=bias))
    assert not found[-1][..., 50:].any()


def test_beside_a_causal_bias(device):
    inputs, bias = operands(device, 1, 2, 40, 32, 90), learned((40, 90), device)
    found = ours(inputs, inputs[0], attn_mask=causal_lower_right(40, 90), bias=bias)
    expected = ours(inputs, inputs[0], attn_mask=bias, is_causal=True, causal_align="bottom_right")
    assert_same(found, expected)


def test_vmap_over_the_mask_alone(device):
    inputs, bias = operands(device, 2, 3, 70, 32), torch.randn(3, 70, 70, device=device)
    mask = torch.rand(2, 1, 4, 1, 70, device=device) < 0.7
    found = torch.vmap(lambda x: cute_attn.sdpa(*inputs, x, bias=bias), 2)(mask)
    assert_same(list(found), [cute_attn.sdpa(*inputs, x, bias=bias) for x in mask.unbind(2)])


@pytest.mark.parametrize("sizes", [(0, 5, 6), (2, 0, 6), (2, 5, 0)], ids=str)
def test_nothing_to_compute(device, sizes):
    batch, queries, keys = sizes
    inputs = operands(device, batch, 3, queries, 8, keys)
    mask = torch.ones(batch, 1, queries, keys, dtype=torch.bool, device=device)
    found = ours(inputs, inputs[0], attn_mask=mask, bias=learned((3, queries, keys), device))
    assert not any(x.any() for x in found)


def test_gradcheck():
    def attention(query, key, value, mask, bias):
        return cute_attn.sdpa(query, key, value, mask, softcap=2.0, return_lse=True, bias=bias)

    inputs = operands("cpu", 2, 2, 5, 4, 6, dtype=torch.float64)
    inputs += [torch.randn(2, 1, 1, 6).double(), torch.randn(2, 5, 6).double()]
    assert torch.autograd.gradcheck(attention, [x.requires_grad_() for x in inputs])


def test_compiled_under_autocast(device):
    def attention(*tensors, **options):
        with torch.autocast(device, torch.bfloat16):
            return cute_attn.sdpa(*tensors, deterministic=True, **options)

    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    inputs = operands(device, 2, 3, 40, 32, dtype=torch.float32)
    options = {
        "attn_mask": torch.rand(2, 1, 1, 40, device=device) < 0.8,
        "bias": learned((3, 40, 40), device, torch.float16),
    }
    found = accuracy.results(compiled, inputs, inputs[0], **options)
    assert (found["out"].dtype, found["dbias"].dtype) == (torch.bfloat16, torch.float16)
    assert_same(found, accuracy.results(attention, inputs, inputs[0], **options))


def test_explain_tells_when_it_is_copied():
    inputs, bias = operands("cpu", 2, 2, 8, 8), torch.randn(2, 8, 8)
    assert cute_attn.explain(*inputs, bias=bias).copies == ()
    assert cute_attn.explain(*inputs, bias[0] > 0, bias=bias).copies == ()
    assert cute_attn.explain(*inputs, bias[0], bias=bias).copies == ("attn_mask", "bias")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.ones(3, 4, 4)}, r"bias has shape \(3, 4, 4\).*\(1, 2, 4, 4\)"),
        ({"bias": torch.ones(1).expand(5, 4)}, r"bias has shape \(5, 4\)"),
        ({"bias": torch.ones(4), "attn_mask": torch.ones(5)}, r"attn_mask has shape \(5,\)"),
        ({"bias": torch.ones(4, dtype=torch.bool)}, r"bias is torch\.bool; float32 and"),
        ({"bias": torch.ones(4, dtype=torch.float16)}, r"bias is torch\.float16"),
        ({"bias": torch.ones(4, device="meta")}, "bias is on meta"),
        ({"bias": 1.0}, "bias must be a tensor"),
        ({"bias": causal_lower_right(4, 4)}, "bias is a CausalBias"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cute_attn.sdpa(*operands("cpu", 1, 2, 4, 8), **options)


def test_nested_tensors_refuse_it():
    nested = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=torch.jagged)
    with pytest.raises(cute_attn.UnsupportedError, match="no bias"):
        cute_attn.sdpa(nested, nested, nested, bias=torch.zeros(1))
