"""`sdpa` under a SparseMask."""

import pytest
import torch
from support import assert_accurate, assert_same, operands, ours, patchy_mask, random_blocks
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import cute_attn
from cute_attn import SparseMask, accuracy


@pytest.mark.parametrize("size", [(128, 128), (64, 64), (16, 16), (48, 80), (256, 32)], ids=str)
@pytest.mark.parametrize("leading", [(1, 1), (2, 1), (1, 4), (2, 4)], ids=str)
def test_blocks(device, size, leading):
    mask, dense = random_blocks(device, leading, 333, 601, size)
    inputs = operands(device, 2, 4, 333, 64, 601, kv_heads=2)
    assert_accurate(inputs, attn_mask=dense, sparse=mask, enable_gqa=True)


@pytest.mark.parametrize(
    "shape", [(2, 3, 300, 592), (2, 1, 1, 592), (3, 300, 1), (300, 592), (592,)], ids=str
)
def test_a_dense_mask_in_any_shape(device, shape):
    dense = patchy_mask((1, *shape), device)[0]
    inputs = operands(device, 2, 3, 300, 32, 592)
    assert_accurate(inputs, attn_mask=dense, sparse=SparseMask.from_dense(dense))


def test_a_block_mask_of_flex(device):
    def neighbours(b, h, i, j):
        return ((i // 23 - j // 23).abs() <= 2 + h) & ((i % 23 - j % 23).abs() <= 3)

    sizes = None, 2, 529, 529, device
    mask = SparseMask.from_flex(flex.create_block_mask(neighbours, *sizes))
    inputs = operands(device, 2, 2, 529, 64)
    assert_accurate(inputs, attn_mask=flex.create_mask(neighbours, *sizes), sparse=mask)


DTYPES_AND_DIMS = [(torch.bfloat16, dim) for dim in (32, 96, 128, 256, 320)]
DTYPES_AND_DIMS += [(torch.float16, 64), (torch.float32, 64)]


@pytest.mark.parametrize(("dtype", "dim"), DTYPES_AND_DIMS, ids=str)
@pytest.mark.parametrize("queries", [3, 200])
@pytest.mark.parametrize(
    "name", ["band", "scores", "learned", "dropout", "deterministic", "reproducible"]
)
def test_with_every_option(request, device, dtype, dim, queries, name):
    is_sm90 = request.node.callspec.params["device"] == "sm90"
    if name == "reproducible" and is_sm90 and (dtype == torch.float32 or dim > 256):
        pytest.skip("only the sm80 family serves this")
    inputs = operands(device, 2, 4, queries, dim, 400, kv_heads=2, dtype=dtype)
    dense = patchy_mask((2, 4, queries, 400), device)
    options = {
        "band": {"is_causal": True, "causal_align": "bottom_right", "window": (250, None)},
        "scores": {"softcap": 3.0, "alibi_slopes": torch.rand(4, device=device) / 50},
        "learned": {
            "bias": torch.randn(4, queries, 400, device=device).to(dtype).requires_grad_(),
            "sinks": torch.randn(4, device=device, requires_grad=True),
            "with_lse": True,
        },
        "dropout": {"dropout_p": 0.25},
        "deterministic": {"deterministic": True},
        "reproducible": {"deterministic": True, "batch_invariant": True},
    }[name]
    mask = SparseMask.from_dense(dense)
    assert_accurate(inputs, attn_mask=dense, sparse=mask, enable_gqa=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dim"), DTYPES_AND_DIMS, ids=str)
def test_batch_invariant(dtype, dim):
    inputs = operands("cuda", 2, 4, 200, dim, 400, kv_heads=2, dtype=dtype)
    dense = patchy_mask((2, 4, 200, 400), "cuda")
    options = {"enable_gqa": True, "batch_invariant": True}
    mask = SparseMask.from_dense(dense)
    out, *_ = assert_accurate(inputs, attn_mask=dense, sparse=mask, **options)
    few = inputs[0][1:, :, 70:73], inputs[1][1:], inputs[2][1:]
    alone = cute_attn.sdpa(*few, SparseMask.from_dense(dense[1:, :, 70:73]), **options)
    assert alone.equal(out[1:, :, 70:73])


@pytest.mark.parametrize("leading", [(2, 1, 1), (1, 3, 2), (3, 1)], ids=str)
def test_several_batch_dims(device, leading):
    inputs = [torch.randn(2, 3, 2, 70, 16, device=device).half() for _ in range(3)]
    mask, dense = random_blocks(device, leading, 70, 70, (16, 32))
    assert_accurate(inputs, attn_mask=dense, sparse=mask)


def test_rows_that_keep_all_blocks_or_none(device):
    inputs = operands(device, 1, 2, 384, 64, 1024)
    keep = torch.zeros(1, 1, 3, 8, dtype=torch.bool, device=device)
    keep[..., 0, :7] = keep[..., 2, 3] = True
    mask = SparseMask.from_blocks(keep, 128)
    out, grad_q, grad_k, grad_v = assert_accurate(inputs, attn_mask=mask.to_dense(), sparse=mask)
    assert not any(x[:, :, 128:256].any() for x in (out, grad_q))
    assert not any(x[:, :, 896:].any() for x in (grad_k, grad_v))
    lse = cute_attn.sdpa(*inputs, mask, return_lse=True)[1]
    assert lse.isneginf().all(0).all(0).equal(torch.arange(384, device=device) // 128 == 1)


def layer(query, key, value, attn_mask):
    return cute_attn.sdpa(query, key, value, attn_mask, deterministic=True)


def rounding_alike(mask):
    """On the GPU a dense mask rounds differently in a tile that overhangs the queries."""
    return mask if mask.device.type == "cuda" else mask.to_dense()


def choosing_layer(query, key, value):
    """As video models do, it keeps the blocks whose mean query and key match best."""
    means = [x.detach().float().unflatten(2, (-1, 32)).mean(3) for x in (query, key)]
    scores = means[0] @ means[1].mT
    keep = scores >= scores.topk(2).values[..., -1:]
    return layer(query, key, value, SparseMask.from_blocks(keep, (32, 32)))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled(device, dynamic):
    """Another mask, with more partial blocks, is an input like any other."""
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    inputs = operands(device, 2, 3, 300, 32, 592)
    for call in range(3):
        mask = SparseMask.from_dense(torch.rand(300, 592, device=device).triu(-90 * call) > 0.5)
        with torch._dynamo.config.patch(error_on_recompile=call > (0 if dynamic else 1)):
            found = accuracy.results(compiled, inputs, inputs[0], attn_mask=mask)
        assert_same(
            found, accuracy.results(layer, inputs, inputs[0], attn_mask=rounding_alike(mask))
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_blocks_chosen_inside_a_compiled_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(choosing_layer, fullgraph=True)
    for length in (192, 256):
        inputs = operands(device, 2, 3, length, 32)
        found = accuracy.results(compiled, inputs, inputs[0])
        assert_same(found, accuracy.results(choosing_layer, inputs, inputs[0]))


@pytest.mark.parametrize("how", ["reentrant", "plain", "compiled"])
def test_checkpointed(device, how):
    def checkpointed(*arguments):
        return checkpoint(layer, *arguments, use_reentrant=how == "reentrant")

    if how == "compiled":
        torch.compiler.reset()
        checkpointed = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    inputs = operands(device, 2, 3, 300, 32, 592)
    mask = SparseMask.from_dense(patchy_mask((3, 300, 592), device))
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = checkpointed(*leaves, mask)
    out.backward(inputs[0])
    expected = ours(inputs, inputs[0], attn_mask=rounding_alike(mask))
    assert_same([out, *(x.grad for x in leaves)], expected)


def test_exported(device):
    class Model(torch.nn.Module):
        forward = staticmethod(layer)

    inputs = operands(device, 1, 2, 100, 32)
    (traced, _), (mask, dense) = (random_blocks(device, (2,), 100, 100, (16, 32)) for _ in range(2))
    program = torch.export.export(Model(), (*inputs, traced))
    assert_same(program.module()(*inputs, mask), layer(*inputs, dense))


def test_vmap(device):
    inputs = operands(device, 3, 2, 128, 32)
    mask, dense = random_blocks(device, (2,), 128, 128, (32, 32))
    assert_same(torch.vmap(layer, (0, 0, 0, None))(*inputs, mask), layer(*inputs, dense))
    assert_same(
        torch.vmap(choosing_layer)(*(x[:, None] for x in inputs))[:, 0], choosing_layer(*inputs)
    )


@pytest.mark.parametrize("mask_dims", [(0, None), (1, None), (None, None), (0, 0)], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("of_bias", [(1, 2, 40, 90), (2, 1, 1, 90)], ids=str)
def test_gradients_for_each_sample(device, mask_dims, batch, of_bias):
    def loss(query, key, value, bias, blocks, patterns):
        mask = SparseMask(blocks, patterns, (40, 90))
        return cute_attn.sdpa(query, key, value, mask, bias=bias, deterministic=True).square().sum()

    inputs = [torch.randn(3, 2, 2, n, 16, device=device).bfloat16() for n in (40, 90, 90)]
    bias = torch.randn(of_bias, device=device)
    whole = SparseMask.from_dense(torch.rand(3, batch, 2, 40, 90, device=device) < 0.5)
    blocks, patterns = whole.blocks, torch.stack([whole.patterns, ~whole.patterns, whole.patterns])
    stored = [
        x[0] if dim is None else x.movedim(0, dim).contiguous()
        for x, dim in zip((blocks, patterns), mask_dims, strict=True)
    ]
    gradients = torch.func.grad(loss, argnums=(0, 1, 2, 3))
    found = torch.vmap(gradients, (0, 0, 0, None, *mask_dims))(*inputs, bias, *stored)
    for i in range(3):
        own = [x if d is None else x.select(d, i) for x, d in zip(stored, mask_dims, strict=True)]
        assert_same([x[i] for x in found], gradients(*(x[i] for x in inputs), bias, *own))


def test_blocks_chosen_inside_a_cuda_graph(gpu):
    inputs = operands(gpu, 2, 3, 256, 64)
    choosing_layer(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = choosing_layer(*inputs)
    for x in inputs:
        x.normal_()
    graph.replay()
    assert out.equal(choosing_layer(*inputs))


def ones(*shape):
    return torch.ones(shape, dtype=torch.bool)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (SparseMask.from_blocks(ones(2, 3, 2, 2), 64), r"\(2, 3, 2, 2\) blocks.*\(2, 3, 2, 3\)"),
        (SparseMask.from_blocks(ones(2, 3, 3, 3), 64), r"\(2, 3, 3, 3\) blocks"),
        (SparseMask.from_blocks(ones(1, 1, 1, 3), 64), r"\(1, 1, 1, 3\) blocks"),
        (SparseMask.from_blocks(ones(2, 2, 2, 3), 64), r"\(2, 2, 2, 3\) blocks"),
        (SparseMask.from_blocks(ones(1, 1, 1, 2, 3), 64), r"\(1, 1, 1, 2, 3\) blocks"),
        (SparseMask.from_dense(ones(100, 149)), r"attn_mask has shape \(100, 149\)"),
        (SparseMask.from_dense(ones(4, 1, 100, 150)), "does not broadcast"),
        (SparseMask.from_dense(ones(100, 150)).to("meta"), "attn_mask is on meta"),
    ],
)
def test_a_mask_that_does_not_fit(mask, message):
    with pytest.raises(ValueError, match=message):
        cute_attn.sdpa(*operands("cpu", 2, 3, 100, 8, 150), mask)


def test_explain_tells_of_no_copy():
    plan = cute_attn.explain(*operands("cpu", 1, 1, 32, 8), SparseMask.from_blocks(ones(2, 2), 16))
    assert plan.copies == ()
