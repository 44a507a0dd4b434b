"""Bad input gets a clear error, and leaves the CUDA context usable."""

import pytest
import torch
from support import assert_accurate, operands

import cute_attn
from cute_attn import library, ops
from cute_attn.call import OPEN, Call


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
    with pytest.raises(RuntimeError, match=message):
        cute_attn.sdpa(*operands("cuda", 1, 1, 16, **keywords))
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
    with library.restricted("d64"), pytest.raises(RuntimeError, match="no forward kernel"):
        cute_attn.sdpa(*operands("cuda", 1, 1, 16, 128))
    with library.restricted("^sm80"), pytest.raises(RuntimeError, match="sm90"):
        cute_attn.sdpa(*operands("cuda", 1, 1, 16, 128), kernel="sm90")
