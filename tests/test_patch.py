"""`patch`, on torch's function and on the libraries that call it."""

import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import calls_to_us, has_fast_fp64, operands, run_python
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint

import cute_attn
from cute_attn._ops import supervision
from cute_attn._patch import routing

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
        assert len(calls) == 1 + (device == "cuda")  # torch's fused layer calls SDPA only there.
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


def left_to_torch(reason):
    return pytest.warns(UserWarning, match=f"leaving a call to torch: .*{reason}")


@pytest.mark.parametrize(
    "attention", [lambda *x: F.scaled_dot_product_attention(*x), imported_earlier]
)
@pytest.mark.parametrize(
    ("device", "others"),
    [
        ("cpu", []),
        pytest.param("cuda", [], marks=pytest.mark.gpu),
        pytest.param("cuda", [SDPBackend.EFFICIENT_ATTENTION], marks=pytest.mark.gpu),
    ],
)
def test_a_gradient_penalty_on_the_math_back_end(device, attention, others):
    def penalty():
        with sdpa_kernel([SDPBackend.MATH, *others], set_priority=bool(others)):
            out = attention(*inputs)
        (grad,) = torch.autograd.grad(out.square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), inputs)

    inputs = [x.requires_grad_() for x in operands(device, 1, 2, 9, 16, dtype=torch.float32)]
    with cute_attn.patch(), left_to_torch("math"):
        found = penalty()
    torch.testing.assert_close(found, penalty())


def test_the_math_back_end_in_a_compiled_function():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def attention(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            first = F.scaled_dot_product_attention(*inputs)
        return first + F.scaled_dot_product_attention(*inputs)

    with cute_attn.patch(), calls_to_us() as calls, left_to_torch("math"):
        attention(*operands("cpu", 1, 2, 9, 16))
    assert len(calls) == 1


def test_a_causal_bias_that_is_left_to_torch():
    inputs = *operands("cpu", 1, 2, 5, 8, 9, dtype=torch.float32), causal_lower_right(5, 9)
    with cute_attn.patch(), sdpa_kernel(SDPBackend.MATH), left_to_torch("math"):
        found = F.scaled_dot_product_attention(*inputs)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*inputs))


def test_derivatives_stay_with_us(device):
    def derivatives():
        tangent = torch.func.jvp(F.scaled_dot_product_attention, inputs, inputs)[1]
        loss = torch.func.grad(
            lambda x: F.scaled_dot_product_attention(x, *inputs[1:]).square().sum()
        )
        return tangent, torch.func.grad(lambda x: loss(x).square().sum())(inputs[0])

    inputs = tuple(operands(device, 1, 2, 40, 16, dtype=torch.float32))
    with cute_attn.patch(), calls_to_us() as calls:
        found = derivatives()
    assert calls.count("forward") == 2 and "backward_tangent" in calls
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(found, derivatives(), atol=1e-4, rtol=1e-4)


def test_forward_mode_twice_goes_to_torch():
    def curvature():
        def tangent(*primals):
            return torch.func.jvp(F.scaled_dot_product_attention, primals, inputs)[1]

        return torch.func.jvp(tangent, inputs, inputs)

    inputs = tuple(x[0] for x in operands("cpu", 1, 2, 9, 16, dtype=torch.float32))
    with cute_attn.patch(), left_to_torch("forward-mode"):
        found = curvature()
    torch.testing.assert_close(found, curvature())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_strided_nested_tensors(device, mode):
    pieces = [torch.randn(n, 2, 16, device=device) for n in (5, 9)]
    with mode():
        needs_grad = torch.is_grad_enabled() and device == "cpu"
        x = torch.nested.nested_tensor(pieces, requires_grad=needs_grad).transpose(1, 2)
        x = x.contiguous() if device == "cpu" else x
        with cute_attn.patch(), left_to_torch("nested"):
            found = [F.scaled_dot_product_attention(x, x, x), imported_earlier(x, x, x)]
        for out in found:
            assert out.requires_grad == needs_grad
            torch.testing.assert_close(out.unbind(), imported_earlier(x, x, x).unbind())


def test_a_subclass_that_implements_its_own_ops():
    from torch.testing._internal.two_tensor import TwoTensor

    first, second = (operands("cpu", 1, 2, 9, 16, dtype=torch.float32) for _ in range(2))
    with cute_attn.patch(), left_to_torch("TwoTensor"):
        found = F.scaled_dot_product_attention(*map(TwoTensor, first, second))
    torch.testing.assert_close(found.b, imported_earlier(*second))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.MultiheadAttention(16, 2)

    def forward(self, x):
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)[0]
        return self.heads(x, x, x, need_weights=False)[0]


def test_fx_tracing():
    layer, x = Layer(), torch.randn(1, 2, 9, 16)
    with cute_attn.patch(), left_to_torch("Proxy"):
        traced = torch.fx.symbolic_trace(layer)
    torch.testing.assert_close(traced(x), layer(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript():
    """It runs in a process of its own, because torch remembers what it has scripted."""
    script = """
import sys, torch, cute_attn
sys.path.append("tests")
from test_patch import Layer
layer, x = Layer(), torch.randn(1, 2, 9, 16)
with cute_attn.patch():
    programs = [torch.jit.script(layer), torch.jit.trace(layer, x, check_trace=False)]
    found = [program(x) for program in programs]
programs.append(torch.jit.script(Layer()))
assert not any("cute_attn::" in str(program.inlined_graph) for program in programs)
torch.testing.assert_close([*found, programs[0](x), programs[1](x)], [layer(x)] * 4)
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export(dynamo, tmp_path):
    if not (dynamo or hasattr(torch.jit, "trace")):
        pytest.skip("this torch has no TorchScript")
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    layer, x, path = Layer().eval(), torch.randn(1, 2, 9, 16), str(tmp_path / "layer.onnx")
    with cute_attn.patch():
        torch.onnx.export(layer, (x,), path, input_names=["x"], dynamo=dynamo)
    (found,) = ReferenceEvaluator(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), layer(x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("masks", ["", "padding", "causal", "causal padding"])
@pytest.mark.filterwarnings("ignore")
def test_an_encoder_in_eval_keeps_its_results(device, masks, nested):
    """Those of padding too, which are zeros where torch goes through nested tensors."""
    layer = torch.nn.TransformerEncoderLayer(64, 2, 96, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).to(device).eval()
    x, index = torch.randn(3, 30, 64, device=device), torch.arange(30, device=device)
    causal = index > index[:, None] if "causal" in masks else None
    padding = index >= index[[29, 20, 7], None] if "padding" in masks else None
    with torch.no_grad():
        with cute_attn.patch(), calls_to_us() as calls:
            found = encoder(x, causal, padding)
        torch.testing.assert_close(found, encoder(x, causal, padding), atol=1e-5, rtol=1e-5)
    assert len(calls) == (2 if device == "cuda" and not masks else 0)


def is_patched():
    with calls_to_us() as calls:
        for attention in (F.scaled_dot_product_attention, imported_earlier):
            attention(*operands("cpu", 1, 1, 4, 8))
    assert len(calls) != 1
    return bool(calls)


def test_patches_that_overlap_in_two_threads():
    entered, may_leave = threading.Event(), threading.Event()

    def first():
        with cute_attn.patch():
            entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=first)
    thread.start()
    assert entered.wait(60)
    with cute_attn.patch():
        assert is_patched()
        may_leave.set()
        thread.join()
        assert is_patched()
    assert not is_patched()


def test_install():
    with cute_attn.patch():
        first, second = cute_attn.install(), cute_attn.install()
        assert is_patched()
    first.remove()
    first.remove()
    assert is_patched()
    second.remove()
    assert not is_patched()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_that_served_no_call_says_so(compiled):
    layer, x = Layer(), torch.randn(1, 2, 9, 16)
    torch.compiler.reset()
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught, cute_attn.patch():
            warnings.simplefilter("always")
            layer(x)
        assert not any("cute_attn" in str(warning.message) for warning in caught)
    with pytest.warns(UserWarning, match="served no call"), cute_attn.patch():
        x.softmax(-1)


def test_a_failed_launch_is_an_error(monkeypatch):
    def fail(*arguments, **keywords):
        raise RuntimeError("cute_attn: launching a kernel: unspecified launch failure")

    monkeypatch.setattr(routing, "sdpa", fail)
    with cute_attn.patch(), pytest.raises(RuntimeError, match="launch failure"):
        F.scaled_dot_product_attention(*operands("cpu", 1, 1, 4, 8))


@pytest.mark.gpu
def test_a_refusal_of_the_library_goes_to_torch():
    inputs = operands("cuda", 1, 2, 9, 128)
    with cute_attn.library.restricted("d64"), cute_attn.patch(), left_to_torch("no forward"):
        found = F.scaled_dot_product_attention(*inputs)
    assert found.equal(F.scaled_dot_product_attention(*inputs))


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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("facts", "dtype", "reason"),
    [
        ({"capability": 100}, torch.bfloat16, "plain 16-bit"),
        ({"has_fast_fp64": False}, torch.float32, "fp64 products"),
    ],
)
def test_calls_that_another_card_would_lose(monkeypatch, facts, dtype, reason):
    card = supervision.card(0) | facts
    monkeypatch.setattr(supervision, "card", lambda index: card)
    with cute_attn.patch():
        with left_to_torch(reason):
            F.scaled_dot_product_attention(*operands("cuda", 1, 2, 4, 64, 100, dtype=dtype))
        with calls_to_us() as calls:
            inputs = operands("cuda", 1, 2, 100, 64, dtype=dtype)
            F.scaled_dot_product_attention(*inputs, torch.rand(100, 100, device="cuda") < 0.9)
    assert calls == ["infer"]


@pytest.mark.gpu
def test_the_card_is_read():
    card, properties = supervision.card(0), torch.cuda.get_device_properties(0)
    assert card["l2_bytes"] == properties.L2_cache_size
    assert 2e5 < card["peak_bytes_per_microsecond"] < 2e7 and 0.05 < card["tensor_speed"] < 1.5
    assert card["has_fast_fp64"] == has_fast_fp64()
