"""`patch`, on torch's function and on the libraries that call it."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support import calls_to_us, operands, run_python
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint

import cute_attn

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_runs_on_us(model, run, count, plain_run=None):
    """The same output and gradients as on torch, through `count` of our calls, and only within."""

    def results(run):
        out = run()
        return out, torch.autograd.grad(
            out.square().mean(), list(model.parameters()), materialize_grads=True
        )

    with cute_attn.patch(), calls_to_us() as calls:
        found = results(run)
    assert calls.count("backward") == count
    with calls_to_us() as calls:
        expected = results(plain_run or run)
    assert not calls
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def multihead(device):
    model = torch.nn.MultiheadAttention(64, 2, batch_first=True).to(device)
    x = torch.randn(3, 50, 64, device=device)
    padding = torch.arange(50, device=device) >= torch.tensor([[50], [31], [7]], device=device)
    return model, lambda x: model(x, x, x, padding, need_weights=False)[0], x, 1


def timm_vit(device):
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", img_size=96, depth=2).to(device)
    return model, model, torch.randn(2, 3, 96, 96, device=device), 2


def diffusers_block(device):
    pytest.importorskip("diffusers")
    from diffusers.models.attention import BasicTransformerBlock

    model = BasicTransformerBlock(80, 2, 40, cross_attention_dim=32).to(device)
    text = torch.randn(2, 77, 32, device=device)
    return (
        model,
        lambda x: model(x, encoder_hidden_states=text),
        torch.randn(2, 64, 80, device=device),
        2,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
@pytest.mark.parametrize("build", [multihead, timm_vit, diffusers_block])
def test_models(device, how, build):
    model, forward, x, count = build(device)
    if how == "compiled":
        torch.compiler.reset()
        forward = torch.compile(forward, fullgraph=True, backend="aot_eager")
    if how == "checkpointed":
        assert_runs_on_us(model, lambda: checkpoint(forward, x, use_reentrant=False), count)
    else:
        assert_runs_on_us(model, lambda: forward(x), count)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(device, mode):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 96, batch_first=True).to(device).eval()
    x = torch.randn(2, 4, 30, 64, device=device)
    with mode():
        with cute_attn.patch(), calls_to_us() as calls:
            found = layer(x[0]), imported_earlier(x, x, x)
        assert len(calls) == 2
        torch.testing.assert_close(
            found, (layer(x[0]), imported_earlier(x, x, x)), atol=1e-3, rtol=1e-3
        )


def test_a_name_imported_earlier_and_a_causal_bias():
    query, key, value = operands("cpu", 1, 2, 5, 8, 9, dtype=torch.float32)
    model = torch.nn.Linear(8, 8)
    assert_runs_on_us(model, lambda: imported_earlier(model(query), key, value, scale=0.5), 1)
    bias = causal_lower_right(5, 9)
    assert_runs_on_us(
        model, lambda: F.scaled_dot_product_attention(model(query), key, value, bias), 1
    )


def test_it_nests_and_is_undone_by_an_error():
    before = F.scaled_dot_product_attention, F.multi_head_attention_forward
    inputs = operands("cpu", 1, 1, 4, 8)
    with pytest.raises(KeyError), cute_attn.patch():
        with cute_attn.patch():
            pass
        with calls_to_us() as calls:
            F.scaled_dot_product_attention(*inputs)
        raise KeyError
    assert calls and before == (F.scaled_dot_product_attention, F.multi_head_attention_forward)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("device", "sizes", "reason"),
    [
        ("meta", {"dim": 8}, "are on meta"),
        pytest.param("cuda", {"dim": 8, "dtype": torch.float64}, "float64", marks=pytest.mark.gpu),
        pytest.param("cuda", {"dim": 1032}, "over 1024", marks=pytest.mark.gpu),
    ],
)
def test_what_we_cannot_serve_goes_to_torch(device, sizes, reason, compiled):
    def attention(*inputs):
        return F.scaled_dot_product_attention(*inputs)

    inputs = operands(device, 1, 2, 9, **sizes)
    expected = attention(*inputs)
    if compiled:
        torch.compiler.reset()
        attention = torch.compile(attention, fullgraph=True, backend="aot_eager")
    with cute_attn.patch(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [attention(*inputs) for _ in range(3)]
    (message,) = (str(x.message) for x in caught if "cute_attn" in str(x.message))
    assert reason in message
    torch.testing.assert_close(found[2], expected)


def test_a_mistake_gets_torchs_error():
    query, key, value = operands("cpu", 1, 2, 4, 8)
    with cute_attn.patch(), pytest.raises(RuntimeError, match="Expected query, key, and value"):
        F.scaled_dot_product_attention(query, key.float(), value)


def test_importing_changes_nothing():
    script = """
import sys, torch, torch.nn.functional as F
from torch.nn.attention import list_flash_attention_impls
def state():
    ops = ["aten::scaled_dot_product_attention", "aten::_flash_attention_forward"]
    return dict(vars(F)), [torch._C._dispatch_dump(op) for op in ops], list_flash_attention_impls()
before = state()
import cute_attn
assert state() == before
assert not {"transformers", "torch.distributed.tensor", "torch._dynamo"} & sys.modules.keys()
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
