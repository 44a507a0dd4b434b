"""Bad input gets a clear error, and leaves the CUDA context usable."""

import math

import pytest
import torch
from support import assert_accurate, operands, run_python

import cute_attn
from cute_attn import library
from cute_attn._call import OPEN, Call
from cute_attn._ops import attention as ops


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(8,), (4, 8), (4, 8)], {}, "at least 2 dims"),
        ([(2, 4, 8), (2, 4, 16), (2, 4, 8)], {}, r"same head dim.*key \(2, 4, 16\)"),
        ([(4, 0), (4, 0), (4, 8)], {}, "at least 1"),
        ([(2, 4, 8), (2, 4, 8), (2, 5, 8)], {}, "same length"),
        ([(1, 4, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8)], {}, "enable_gqa=True"),
        ([(1, 4, 4, 8), (1, 3, 4, 8), (1, 3, 4, 8)], {"enable_gqa": True}, "must divide"),
        ([(2, 1, 4, 8), (3, 1, 4, 8), (3, 1, 4, 8)], {}, "do not broadcast"),
    ],
)
def test_shapes(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        cute_attn.sdpa(*map(torch.randn, shapes), **options)


def test_dtypes_and_devices():
    query, key, value = operands("cpu", 1, 1, 4, 8)
    with pytest.raises(TypeError, match=r"key torch\.float32"):
        cute_attn.sdpa(query, key.float(), value)
    with pytest.raises(TypeError, match=r"query torch\.int32"):
        cute_attn.sdpa(query.int(), key.int(), value.int())
    with pytest.raises(TypeError, match="key must be a tensor"):
        cute_attn.sdpa(query, None, value)
    with pytest.raises(ValueError, match="value is on meta"):
        cute_attn.sdpa(query, key, value.to("meta"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": torch.ones(3, 4, 4)}, r"attn_mask has shape \(3, 4, 4\).*\(1, 2, 4, 4\)"),
        ({"attn_mask": torch.ones(1, 1, 1, 4, 4)}, "does not broadcast"),
        ({"attn_mask": torch.ones(4, 4, dtype=torch.int64)}, r"attn_mask is torch\.int64"),
        ({"attn_mask": torch.ones(4, 4, dtype=torch.float16)}, r"attn_mask is torch\.float16"),
        ({"attn_mask": [[True]]}, "attn_mask must be a tensor"),
        ({"dropout_p": 1.5}, r"dropout_p is 1\.5"),
        ({"dropout_p": -0.1}, r"dropout_p is -0\.1"),
        ({"causal_align": "left"}, "causal_align is 'left'"),
        ({"window": (-1, 0)}, r"window is \(-1, 0\)"),
        ({"window": 5}, "window is 5"),
        ({"window": (1.5, 0)}, r"window is \(1.5, 0\)"),
        ({"window": (torch.tensor(1.0), 0)}, "window is"),
        ({"scale": math.nan}, "scale is nan"),
        ({"scale": -math.inf}, "scale is -inf"),
        ({"scale": 1e300}, r"scale is 1e\+300"),
        ({"scale": "1"}, "scale must be a number"),
        ({"scale": torch.tensor(1.0, requires_grad=True)}, "scale gets no gradient"),
        ({"softcap": torch.tensor(1.0, requires_grad=True)}, "softcap gets no gradient"),
        ({"dropout_p": torch.tensor(0.0, requires_grad=True)}, "dropout_p gets no gradient"),
        ({"dropout_p": math.nan}, "dropout_p is nan"),
        ({"softcap": 0.0}, r"softcap is 0\.0"),
        ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes has shape \(3,\)"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, "gets no gradient"),
        ({"sinks": torch.ones(1, 2)}, r"sinks has shape \(1, 2\)"),
        ({"kernel": "sm70"}, "kernel is 'sm70'"),
        ({"kernel": "sm90"}, "needs CUDA tensors"),
    ],
)
def test_options(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        cute_attn.sdpa(*operands("cpu", 1, 2, 4, 8), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dim": 1032}, "query has head dim 1032.*1024"),
        ({"dim": 64, "dim_v": 1025}, "value has head dim 1025.*1024"),
        ({"dim": 64, "dtype": torch.float64}, "Double.*bfloat16 and float32"),
    ],
)
def test_limits_of_the_kernels(keywords, message):
    inputs = operands("cuda", 1, 1, 16, **keywords)
    torch.compiler.reset()
    for attention in (cute_attn.sdpa, torch.compile(cute_attn.sdpa, backend="aot_eager")):
        with pytest.raises(cute_attn.UnsupportedError, match=message):
            attention(*inputs)
    assert_accurate(operands("cuda", 1, 1, 16, 64))


@pytest.mark.gpu
def test_the_op_checks_its_own_arguments():
    query, key, value = operands("cuda", 2, 2, 16, 64)
    call = Call(query, key, value, *[None] * 4, 1.0, 0.0, 0.0, OPEN, OPEN, False, None, 0)
    for name, wrong in {
        "value": value[:, :, :8],
        "mask": key,
        "sinks": torch.ones(3).cuda(),
    }.items():
        with pytest.raises(RuntimeError, match=f"{name}'s shape"):
            ops.FORWARD(*call._replace(**{name: wrong}))
    with pytest.raises(RuntimeError, match="key is not on"):
        ops.FORWARD(*call._replace(key=key.cpu()))
    out, lse = ops.FORWARD(*call)
    with pytest.raises(RuntimeError, match="lse's shape"):
        ops.BACKWARD(out, None, out, lse[:1], False, *call)


@pytest.mark.gpu
def test_a_variant_is_missing():
    with (
        library.restricted("d64"),
        pytest.raises(cute_attn.UnsupportedError, match="no forward kernel"),
    ):
        cute_attn.sdpa(*operands("cuda", 1, 1, 16, 128))
    with library.restricted("^sm80"), pytest.raises(RuntimeError, match="sm90"):
        cute_attn.sdpa(*operands("cuda", 1, 1, 16, 128), kernel="sm90")


@pytest.mark.parametrize("index", range(3))
def test_one_tensor_on_meta(device, index):
    inputs = operands(device, 1, 2, 16, 64)
    inputs[index] = inputs[index].to("meta")
    with pytest.raises(ValueError, match="meta"):
        cute_attn.sdpa(*inputs)
    with pytest.raises(ValueError, match="meta"):
        ops.FORWARD(*inputs, *[None] * 4, 1.0, 0.0, 0.0, OPEN, OPEN, False, None, 0)


@pytest.mark.parametrize("scale", [math.inf, torch.tensor(0.5, requires_grad=True)], ids=str)
def test_a_bad_scale_in_every_function(device, scale):
    inputs, offsets = operands(device, 1, 2, 16, 64), torch.tensor([0, 2], device=device)
    for attention in (
        lambda: cute_attn.sdpa(*inputs, scale=scale),
        lambda: cute_attn.varlen_sdpa(*(x[0] for x in inputs), offsets, offsets, 2, 2, scale=scale),
        lambda: cute_attn.kvcache_sdpa(*inputs, offsets[1:], scale=scale),
    ):
        with pytest.raises((ValueError, cute_attn.UnsupportedError), match="scale"):
            attention()


def test_a_refusal_keeps_its_older_types():
    assert issubclass(cute_attn.UnsupportedError, NotImplementedError)
    with torch._subclasses.FakeTensorMode(), pytest.raises(ValueError) as caught:
        cute_attn.sdpa(*[torch.empty(1, 1, 4, 8, device="xla")] * 3)
    assert isinstance(caught.value, cute_attn.UnsupportedError)


@pytest.mark.gpu
def test_out_of_memory():
    """It runs in a process of its own, whose share of the card it can limit."""
    script = """
import pytest, torch, cute_attn
x = torch.randn(1, 64, 4096, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
small, odd = x[:, :1, :64].detach(), x.detach()[..., 1:]
mask = torch.zeros(4096, 4096, device="cuda").T
compiled = torch.compile(cute_attn.sdpa, backend="aot_eager")
compiled(x, x, x)
expected, out = cute_attn.sdpa(small, small, small), cute_attn.sdpa(x, x, x)
torch.cuda.empty_cache()
whole = torch.cuda.get_device_properties().total_memory
torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (30 << 20)) / whole)
for run in (
    lambda: cute_attn.sdpa(x, x, x),
    lambda: cute_attn.sdpa(*[x.detach()] * 3),
    lambda: compiled(x, x, x),
    lambda: torch.autograd.grad(out, x, x.detach()),
    lambda: cute_attn.sdpa(odd[:, :, :1], odd, odd),
    lambda: cute_attn.sdpa(*[x[:, :1]] * 3, mask),
):
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory."):
        run()
with cute_attn.patch(), pytest.raises(torch.OutOfMemoryError, match="cute_attn"):
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
assert cute_attn.sdpa(small, small, small).equal(expected)
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr[-3000:]
