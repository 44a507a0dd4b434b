"""The ops under torch's transforms and tools."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from support import assert_same, named_results, operands, patchy_mask
from torch.utils.flop_counter import FlopCounterMode

import cute_attn
from cute_attn import accuracy
from cute_attn._call import OPEN, Call
from cute_attn._ops import attention as ops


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


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_func_grad(device, backend, mapped):
    def loss(query, key, value, mask):
        return layer(query, key, value, mask).float().square().sum()

    inputs, mask = layer_inputs(device, 2, 40)
    inputs = [*(x.float() for x in inputs), mask.detach()]
    gradients = torch.func.grad(loss, (0, 1, 2, 3))
    if mapped:
        gradients = torch.vmap(gradients, (0, None, None, None))
        inputs[0] = torch.stack([inputs[0], -inputs[0]])
    torch.compiler.reset()
    found = torch.compile(gradients, fullgraph=True, backend=backend)(*inputs)
    assert found[0].any()
    assert_same(found, gradients(*inputs))


def test_a_bound_from_item_in_a_full_graph(device):
    def attention(query, key, value):
        longest = offsets.diff().max().item()
        return cute_attn.varlen_sdpa(query, key, value, offsets, offsets, longest, longest)

    offsets = torch.tensor([0, 20, 50], device=device)
    inputs = [x[0].transpose(0, 1) for x in operands(device, 1, 2, 50, 16)]
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
        for middle in (20, 45):
            offsets[1] = middle
            found, expected = (
                accuracy.results(f, inputs, inputs[0]) for f in (compiled, attention)
            )
            assert_same(found, expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["numpy", "numpy32", "tensor", "tensor on the device"])
def test_numbers_of_other_types(device, kind, compiled):
    def attention(left, longest, scale):
        options = {"window": (left, None), "scale": scale, "softcap": scale}
        tokens = [x[0].transpose(0, 1) for x in inputs]
        return (
            cute_attn.sdpa(*inputs, **options),
            cute_attn.sdpa(*inputs, scale=scale),
            cute_attn.varlen_sdpa(*tokens, offsets, offsets, longest, longest, **options),
            cute_attn.flash_attn.flash_attn_func(*inputs, window_size=(left, left)),
        )

    convert = {
        "numpy": lambda x: np.array(x)[()],
        "numpy32": lambda x: np.int32(x) if isinstance(x, int) else np.float32(x),
        "tensor": torch.tensor,
        "tensor on the device": lambda x: torch.tensor(x, device=device),
    }[kind]
    inputs, offsets = operands(device, 1, 2, 50, 16), torch.tensor([0, 20, 50], device=device)
    torch.compiler.reset()
    run = torch.compile(attention, backend="aot_eager") if compiled else attention
    for numbers in ((7, 30, 0.5), (3, 40, 0.25)):
        assert_same(run(*map(convert, numbers)), attention(*numbers))


@pytest.mark.parametrize("whole", [np.array([7, 2]), torch.tensor([7, 2])], ids=type)
def test_a_window_as_one_array(device, whole):
    inputs = operands(device, 1, 2, 50, 16)
    assert cute_attn.sdpa(*inputs, window=whole).equal(cute_attn.sdpa(*inputs, window=(7, 2)))


def flops_of(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def test_flops(device):
    inputs = operands(device, 2, 4, 30, 16, 50, 8, kv_heads=2)
    grad_out = torch.ones_like(inputs[0][..., :8])
    forward, backward = 2 * 4 * (16 + 8), 2 * 4 * (3 * 16 + 2 * 8)  # Of one query and one key.
    for options in ({}, {"softcap": 2.0}, {"return_lse": True}):
        found = flops_of(lambda x=options: cute_attn.sdpa(*inputs, enable_gqa=True, **x))
        assert found == forward * 2 * 30 * 50
    found = flops_of(lambda: accuracy.results(cute_attn.sdpa, inputs, grad_out, enable_gqa=True))
    assert found == (forward + backward) * 2 * 30 * 50

    def packed(*tensors):
        tokens = [x[0].transpose(0, 1) for x in tensors]
        offsets = [torch.tensor(x, device=device) for x in ([0, 10, 30], [0, 45, 50])]
        return cute_attn.varlen_sdpa(*tokens, *offsets, 30, 50).transpose(0, 1)

    found = flops_of(lambda: accuracy.results(packed, inputs, grad_out[0]))
    assert found == (forward + backward) * (10 * 45 + 20 * 5)
    lengths = torch.tensor([40, 33], device=device)
    assert flops_of(lambda: cute_attn.kvcache_sdpa(*inputs, lengths)) == forward * 30 * (40 + 33)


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


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("length", [1500, 6000])
def test_a_green_context_stays_current(gpu, deterministic, length):
    """Most blocks start only after those on the context's few SMs have drawn all tiles."""
    inputs = operands(gpu, 4, 16, length, 64)
    options = {"is_causal": True, "deterministic": deterministic}
    expected, whole_card = named_results(inputs, inputs[0], **options), current_context()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        part = current_context()
        with torch.autograd.set_multithreading_enabled(False):
            found = named_results(inputs, inputs[0], **options)
        cute_attn.merge([inputs[0]] * 2, [inputs[0][..., 0]] * 2)
        assert current_context() == part != whole_card
    finally:
        green.pop_context()
    torch.cuda.synchronize()
    assert_same(found, expected)


def test_a_thread_that_has_no_context_yet(gpu):
    inputs, found = operands(gpu, 1, 2, 300, 64), []
    expected = cute_attn.sdpa(*inputs)
    thread = threading.Thread(target=lambda: found.append(cute_attn.sdpa(*inputs)))
    thread.start()
    thread.join()
    assert found[0].equal(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_calls_from_several_threads(gpu, dtype):
    """Each thread has a stream and a shape of its own, and they start together."""
    cases = [operands(gpu, 2, 8, 300 + 70 * i, 32 * (1 + i), dtype=dtype) for i in range(8)]
    barrier = threading.Barrier(len(cases))

    def results(inputs):
        return accuracy.results(
            cute_attn.sdpa, inputs, inputs[0], is_causal=True, deterministic=True
        )

    def repeat(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            barrier.wait()
            found = [results(inputs) for _ in range(10)]
            torch.cuda.current_stream().synchronize()
        return found

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(cases)) as pool:
        repeats = list(pool.map(repeat, cases))
    for inputs, found in zip(cases, repeats, strict=True):
        torch.testing.assert_close(found, [results(inputs)] * len(found), atol=0, rtol=0)


@pytest.mark.gpu
def test_a_plain_forward_whose_backward_is_intercepted():
    """The forward takes the plain op. Its recomputation and its backward take the general ones."""
    inputs = [x.requires_grad_() for x in operands("cuda", 2, 4, 100, 64)]
    expected = torch.autograd.grad(cute_attn.sdpa(*inputs, is_causal=True), inputs, inputs[0])
    out = torch.utils.checkpoint.checkpoint(
        cute_attn.sdpa, *inputs, is_causal=True, use_reentrant=False
    )
    with FlopCounterMode(display=False) as counter:
        found = torch.autograd.grad(out, inputs, inputs[0])
    assert_same(found, expected)
    assert counter.get_total_flops() == (2 + 5) * 2 * 2 * 4 * 100 * 100 * 64


@pytest.mark.gpu
@pytest.mark.parametrize("by_argument", [False, True])
def test_determinism_of_a_call_with_no_other_option(by_argument):
    inputs = [x.requires_grad_() for x in operands("cuda", 2, 8, 3000, 128)]
    torch.use_deterministic_algorithms(not by_argument)
    try:
        out = cute_attn.sdpa(*inputs, deterministic=by_argument or None)
        grads = [torch.autograd.grad(out, inputs[0], out, retain_graph=True)[0] for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(x.equal(grads[0]) for x in grads)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_plain_ops_equal_the_general_ones(is_causal):
    inputs = operands("cuda", 2, 8, 300, 64, kv_heads=2)
    options = {"is_causal": is_causal, "enable_gqa": True, "scale": 0.1}
    found = accuracy.results(cute_attn.sdpa, inputs, inputs[0], **options)
    assert_same(found, named_results(inputs, inputs[0], **options))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", ["export", "trace"])
def test_a_program_keeps_no_stride_of_its_example_mask(tool):
    class Model(torch.nn.Module):
        def forward(self, query, mask):
            return cute_attn.sdpa(query, query, query, mask)

    query, mask = torch.randn(2, 3, 2, 5, 8), torch.randn(2, 3, 1, 5, 5)
    example = query, mask[:1, :1].expand_as(mask)
    if tool == "export":
        program = torch.export.export(Model(), example).module()
    else:
        program = torch.jit.trace(Model(), example)
    assert_same(program(query, mask), Model()(query, mask))
