"""Bad input gets a clear error, and leaves the CUDA context usable."""

import pytest
import torch
from support import assert_accurate, operands

import cute_attn
from cute_attn import library, ops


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
    with pytest.raises(TypeError, match="must be tensors"):
        cute_attn.sdpa(query, None, value)
    with pytest.raises(ValueError, match="value meta"):
        cute_attn.sdpa(query, key, value.to("meta"))


def test_what_is_not_supported():
    inputs = operands("cpu", 1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match="attn_mask"):
        cute_attn.sdpa(*inputs, attn_mask=torch.ones(4, 4, dtype=torch.bool))
    with pytest.raises(NotImplementedError, match=r"dropout_p is 0\.1"):
        cute_attn.sdpa(*inputs, dropout_p=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dim": 264}, "query has head dim 264.*256"),
        ({"dim": 64, "dim_v": 257}, "value has head dim 257.*256"),
        ({"dim": 64, "dtype": torch.float32}, "Float.*float16 and bfloat16"),
        ({"dim": 64, "dtype": torch.float64}, "Double.*float16 and bfloat16"),
    ],
)
def test_limits_of_the_kernels(keywords, message):
    with pytest.raises(RuntimeError, match=message):
        cute_attn.sdpa(*operands("cuda", 1, 1, 16, **keywords))
    assert_accurate(operands("cuda", 1, 1, 16, 64))


@pytest.mark.gpu
def test_the_op_checks_its_own_arguments():
    query, key, value = operands("cuda", 2, 2, 16, 64)
    with pytest.raises(RuntimeError, match="value's shape"):
        ops.forward(query, key, value[:, :, :8], 1.0, False, 0)
    with pytest.raises(RuntimeError, match="key is not on"):
        ops.forward(query, key.cpu(), value, 1.0, False, 0)
    out, lse = ops.forward(query, key, value, 1.0, False, 0)
    with pytest.raises(RuntimeError, match="lse's shape"):
        ops.backward(out, query, key, value, out, lse[:1], 1.0, False, 0)


@pytest.mark.gpu
def test_a_variant_is_missing():
    with library.restricted("d64"), pytest.raises(RuntimeError, match="no forward kernel"):
        cute_attn.sdpa(*operands("cuda", 1, 1, 16, 128))
