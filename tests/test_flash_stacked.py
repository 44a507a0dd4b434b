"""flash-attn's functions on stacked tensors, their LSE, and `bert_padding`."""

import numpy as np
import pytest
import torch
from support import assert_within_rule, operands

from cute_attn import accuracy, flash_attn
from cute_attn.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input


def call(form, q, k, v, *options, **keywords):
    """Takes (2, 70, heads, dim), and passes it to the function of that form."""
    lengths = []
    if "varlen" in form:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        offsets = torch.arange(3, device=q.device).int() * 70
        lengths = [offsets, np.int64(70)] if "qkv" in form else [offsets, offsets, 70, 70]
    tensors = [torch.stack([q, k, v], -3)] if "qkv" in form else [q, torch.stack([k, v], -3)]
    return getattr(flash_attn, f"flash_attn_{form}_func")(*tensors, *lengths, *options, **keywords)


FORMS = ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"]


@pytest.mark.parametrize("form", FORMS)
def test_results_and_gradients(device, form):
    def attention(*inputs):
        rows_first = (x.transpose(1, 2) for x in inputs)
        out = call(form, *rows_first, 0.0, 0.2, True, window_size=torch.tensor([20, -1]))
        return out.view(2, 70, 8, 64).transpose(1, 2)

    inputs = operands(device, 2, 8, 70, 64, kv_heads=8 if "qkv" in form else 2)
    grad_out = torch.randn_like(inputs[0])
    options = {"scale": 0.2, "is_causal": True, "window": (20, None), "enable_gqa": True}
    assert_within_rule(accuracy.results(attention, inputs, grad_out), inputs, grad_out, **options)


@pytest.mark.parametrize("form", FORMS)
def test_return_attn_probs_gives_the_lse(device, form):
    q, k, v = (x.transpose(1, 2) for x in operands(device, 2, 8, 70, 64, kv_heads=8))
    out, lse, dropout_mask = call(form, q, k, v, return_attn_probs=True)
    expected = (torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 8).logsumexp(-1)
    if "varlen" in form:
        expected = expected.transpose(0, 1).flatten(1)
    torch.testing.assert_close(lse, expected.float(), atol=1e-4, rtol=0)
    torch.testing.assert_close(out, call(form, q, k, v))
    assert dropout_mask.numel() == 0


def test_a_wrong_stack_is_named():
    with pytest.raises(ValueError, match=r"qkv is \(1, 4, 2, 2, 8\).*batch, rows, 3, heads"):
        flash_attn.flash_attn_qkvpacked_func(torch.zeros(1, 4, 2, 2, 8))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_unpad_and_pad(dtype):
    states = torch.randn(3, 4, 2, 5, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]]).to(dtype)
    tokens, indices, offsets, longest, used = unpad_input(states, mask)
    assert indices.tolist() == [1, 2, 3, 8, 9] and offsets.tolist() == [0, 3, 3, 5]
    assert longest == 3 and used.tolist() == [3, 0, 2]
    assert offsets.dtype == used.dtype == torch.int32
    assert tokens.equal(states[mask.bool()])
    assert tokens.equal(index_first_axis(states.flatten(0, 1), indices.int()))

    padded, grad_out = pad_input(tokens, indices, 3, 4), torch.randn_like(states)
    assert padded.equal(states * mask[..., None, None])
    assert torch.autograd.grad(padded, states, grad_out)[0].equal(grad_out * mask[..., None, None])


def test_unused_tokens_are_kept_but_not_counted():
    mask, unused = torch.tensor([[1, 1, 0], [1, 0, 0]]), torch.tensor([[0, 0, 1], [0, 0, 0]])
    _, indices, offsets, longest, used = unpad_input(torch.zeros(2, 3, 8), mask, unused)
    assert indices.tolist() == [0, 1, 2, 3] and offsets.tolist() == [0, 3, 4]
    assert longest == 3 and used.tolist() == [2, 1]


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="attention_mask is"):
        unpad_input(torch.zeros(2, 3, 8), torch.ones(2, 2))
