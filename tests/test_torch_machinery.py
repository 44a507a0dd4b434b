"""The ops under torch's transforms and tools."""

import pytest
import torch
from support import assert_same, named_results, operands, patchy_mask
from torch.autograd import forward_ad

import cute_attn
from cute_attn import accuracy, ops
from cute_attn.call import OPEN, Call


@pytest.mark.parametrize("dim", [32, 20])
@pytest.mark.parametrize("plain", [True, False])
def test_opcheck(device, dim, plain):
    inputs = operands(device, 2, 4, 33, dim, 47, 16, 2)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs]
    call = Call(*inputs, *[None] * 4, 0.2, 0.0, 0.0, OPEN, 0, False, True, 0)
    if not plain:
        mask, sinks = (
            torch.randn(size, device=device).requires_grad_() for size in [(1, 4, 1, 47), 4]
        )
        call = call._replace(
            mask=mask, sinks=sinks, slopes=torch.rand(2, 4, device=device), softcap=5.0
        )
        call = call._replace(seed=torch.tensor([7], device=device), dropout_p=0.1)
    torch.library.opcheck(ops.FORWARD, tuple(call))
    call = [x.detach() if isinstance(x, torch.Tensor) else x for x in call]
    out, lse = ops.FORWARD(*call)
    torch.library.opcheck(ops.BACKWARD, (out, lse[..., 0], out, lse, not plain, *call))


def test_opcheck_merge(device):
    parts = [torch.randn(size, device=device, requires_grad=True) for size in [(3, 5, 8), (3, 5)]]
    torch.library.opcheck(torch.ops.cute_attn.merge.default, tuple(parts))


def test_gradcheck():
    def attention(query, key, value, mask, sinks):
        torch.manual_seed(0)
        return cute_attn.sdpa(
            query, key, value, mask, 0.3, True, sinks=sinks, softcap=2.0, return_lse=True
        )

    inputs = operands("cpu", 1, 2, 5, 4, 6, 3, 1, torch.float64)
    inputs += [torch.randn(5, 6).double(), torch.randn(2).double()]
    assert torch.autograd.gradcheck(attention, [x.requires_grad_() for x in inputs])


def layer(query, key, value, attn_mask):
    options = {"window": (50, 3), "softcap": 9.0, "enable_gqa": True, "deterministic": True}
    out, lse = cute_attn.sdpa(query, key, value, attn_mask, return_lse=True, **options)
    other = cute_attn.sdpa(query, key, value, is_causal=True, enable_gqa=True, return_lse=True)
    return cute_attn.merge([out, other[0]], [lse, other[1]])[0]


def layer_inputs(device, batch, length):
    inputs = operands(device, batch, 4, length, 32, length + 9, kv_heads=2)
    return inputs, torch.randn(length, length + 9, device=device, requires_grad=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compile_with_dynamic_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for call, (batch, length) in enumerate([(3, 70), (5, 100)]):
        inputs, mask = layer_inputs(device, batch, length)
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            found = accuracy.results(compiled, inputs, inputs[0], attn_mask=mask)
        assert_same(found, accuracy.results(layer, inputs, inputs[0], attn_mask=mask))


def test_compile_draws_dropout_and_follows_autocast(device):
    torch.compiler.reset()
    compiled = torch.compile(cute_attn.sdpa, fullgraph=True, backend="aot_eager")
    inputs = [x[0] for x in operands(device, 1, 2, 40, 16, dtype=torch.float32)]
    with torch.autocast(device, torch.bfloat16):
        first, second = (compiled(*inputs, dropout_p=0.5) for _ in range(2))
    assert first.dtype == torch.bfloat16 and not first.equal(second)


def test_export(device, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, query, key, value, attn_mask):
            return layer(query, key, value, attn_mask)

    inputs, mask = layer_inputs(device, 3, 70)
    any_size = torch.export.Dim.DYNAMIC
    shapes = [{0: any_size, 2: any_size}] * 3 + [{0: any_size, 1: any_size}]
    torch.export.save(
        torch.export.export(Layer(), (*inputs, mask), dynamic_shapes=shapes), tmp_path / "layer.pt2"
    )
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    inputs, mask = layer_inputs(device, 5, 100)
    found = accuracy.results(
        lambda *x, attn_mask: loaded(*x, attn_mask), inputs, inputs[0], attn_mask=mask
    )
    assert_same(found, accuracy.results(layer, inputs, inputs[0], attn_mask=mask))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_holds_the_op():
    inputs = [x.requires_grad_() for x in operands("cpu", 1, 2, 9, 16)]
    traced = torch.jit.trace(lambda *x: cute_attn.sdpa(*x, scale=0.2), inputs, check_trace=False)
    assert "cute_attn::forward" in [node.kind() for node in traced.graph.nodes()]


def test_a_subclass_keeps_its_type_and_gets_gradients():
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            if function is ops.FORWARD:
                grad_modes.append(torch.is_grad_enabled())
            return super().__torch_function__(function, types, arguments, options)

    grad_modes, inputs = [], operands("cpu", 1, 2, 9, 16)
    out = cute_attn.sdpa(*(x.as_subclass(Tagged).requires_grad_() for x in inputs))
    assert type(out) is Tagged and out.requires_grad and grad_modes == [True]


def test_another_ops_kernel_builds_no_graph():
    inputs = [x.requires_grad_() for x in operands("cpu", 1, 2, 9, 16)]
    with torch._C._AutoDispatchBelowAutograd():
        assert not cute_attn.sdpa(*inputs).requires_grad


@pytest.mark.parametrize("mapped", ["q", "qkv", "km", "s"])
@pytest.mark.parametrize("mask_batch", [1, 2])
def test_vmap_and_per_sample_gradients(device, mapped, mask_batch):
    def loss(query, key, value, mask, sinks):
        out = cute_attn.sdpa(query, key, value, mask, sinks=sinks, alibi_slopes=slopes)
        return out.float().square().sum(), out

    slopes = torch.rand(2, device=device)
    shapes = dict(zip("qkvms", [(2, 2, 40, 16)] * 3 + [(mask_batch, 1, 40, 40), (2,)], strict=True))
    inputs = [
        torch.randn(*shape, *[3][: name in mapped], device=device).half()
        for name, shape in shapes.items()
    ]
    dims = tuple(-1 if name in mapped else None for name in shapes)
    gradients = torch.func.grad(loss, tuple(range(5)), has_aux=True)
    grads, outs = torch.vmap(gradients, dims)(*inputs)
    assert torch.vmap(loss, dims)(*inputs)[1].equal(outs)
    for index in range(3):
        sample = [
            (x if dim is None else x[..., index]).requires_grad_()
            for x, dim in zip(inputs, dims, strict=True)
        ]
        total, out = loss(*sample)
        assert_same([x[index] for x in (outs, *grads)], [out, *torch.autograd.grad(total, sample)])


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_with_dropout(device, randomness):
    inputs = [x.expand(2, *x.shape) for x in operands(device, 1, 2, 40, 16)]
    first, second = torch.vmap(cute_attn.sdpa, randomness=randomness)(*inputs, dropout_p=0.5)
    assert first.equal(second) == (randomness == "same")


def test_double_backward_is_refused(device):
    query, key, value = (x.requires_grad_() for x in operands(device, 1, 1, 8, 16))
    (grad,) = torch.autograd.grad(cute_attn.sdpa(query, key, value).sum(), query, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        grad.sum().backward()
    first = torch.func.grad(lambda x: cute_attn.sdpa(x, key, value).sum())
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.func.grad(lambda x: first(x).sum())(query)


def test_forward_mode_is_refused(device):
    query, key, value = operands(device, 1, 1, 8, 16)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: cute_attn.sdpa(x, key, value), (query,), (query,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        cute_attn.sdpa(forward_ad.make_dual(query, query), key, value)


@pytest.mark.parametrize("masked", [False, True])
def test_graphs_replay_on_new_data_on_concurrent_streams(gpu, masked):
    runs = []
    for _ in range(3):
        inputs = operands(gpu, 4, 16, 1000, 64)
        options = {"is_causal": True, "deterministic": masked}
        options["attn_mask"] = patchy_mask((1000, 1000), gpu) if masked else None
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = accuracy.results(cute_attn.sdpa, inputs, inputs[0], **options)
        runs.append((inputs, options, found, graph, torch.cuda.Stream()))
    for _ in range(3):
        for inputs, options, *_ in runs:
            inputs[1].normal_()
            if masked:
                options["attn_mask"].copy_(patchy_mask((1000, 1000), gpu))
        torch.cuda.synchronize()
        for *_, graph, stream in runs * 2:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for inputs, options, found, *_ in runs:
            assert_same(found, named_results(inputs, inputs[0], **options))
