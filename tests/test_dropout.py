"""Dropout: its rate, its randomness, and that the backward drops the same weights."""

import pytest
import torch
from support import assert_accurate, assert_same, dropout_gains, operands, ours, peaked
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cute_attn
from cute_attn import accuracy
from cute_attn._ops import attention as ops


@pytest.mark.parametrize("p", [0.001, 0.2, 0.9])
def test_rate_and_independence(device, p):
    dropped = dropout_gains(operands(device, 2, 4, 512, 128), p, seed=1) == 0

    def is_near(events, probability):
        deviation = (probability * (1 - probability) / events.numel()) ** 0.5
        return abs(events.double().mean() - probability) < 5 * deviation + 2**-17

    assert is_near(dropped, p)
    for dim, size in enumerate(dropped.shape):
        for step in (step for step in (1, 2, 8, 16, 64) if step < size):
            pairs = dropped.unflatten(dim, (-1, 2, step)).movedim(dim + 1, 0)
            assert is_near(pairs[0] & pairs[1], p * p), (dim, step)


@pytest.mark.parametrize("dim", [32, 128, 256])
def test_backward_drops_the_same_weights(device, dim):
    assert_accurate(operands(device, 1, 2, 300, dim), dropout_p=0.2, is_causal=True)


def test_p_of_1_gives_zeros(device):
    inputs = operands(device, 1, 2, 100, 64)
    assert not any(result.any() for result in ours(inputs, inputs[0], dropout_p=1.0))


def test_follows_manual_seed(device):
    inputs = operands(device, 1, 2, 100, 64)
    torch.manual_seed(5)
    first, second = (cute_attn.sdpa(*inputs, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(5)
    assert cute_attn.sdpa(*inputs, dropout_p=0.5).equal(first) and not second.equal(first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    def layer(*inputs):
        return cute_attn.sdpa(*inputs, dropout_p=0.3)

    def grads(attention):
        torch.manual_seed(3)
        leaves = [x.clone().requires_grad_() for x in inputs]
        attention(*leaves).backward(inputs[0])
        return [x.grad for x in leaves]

    inputs = operands(device, 1, 2, 200, 64)
    assert_same(grads(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)), grads(layer))


@pytest.mark.parametrize("dim", [64, 256, 512])
def test_one_key_has_all_of_the_weight(device, dim):
    inputs = peaked(operands(device, 2, 4, 300, dim), score=40)
    assert_accurate(inputs, dropout_p=0.1)
    assert_accurate(inputs, dropout_p=0.5, with_lse=True)  # Its gradient is then the LSE's.


def dropping(query, key, value, packed=False):
    if not packed:
        return cute_attn.sdpa(query.sin(), key.sin(), value, dropout_p=0.5)
    offsets = torch.arange(2, device=query.device) * 64
    tokens = [x[0].transpose(0, 1) for x in (query.sin(), key.sin(), value)]
    out = cute_attn.varlen_sdpa(*tokens, offsets, offsets, 64, 64, dropout_p=0.5)
    return out.transpose(0, 1)[None]


def assert_both_passes_drop_alike(attention, device):
    """With V and the output's gradient the identity, dV is the output transposed."""
    query, key, _ = operands(device, 1, 2, 64, 64, dtype=torch.float32)
    identity = torch.eye(64, device=device).expand_as(query).contiguous()
    first, second = (accuracy.results(attention, [query, key, identity], identity) for _ in "ab")
    torch.testing.assert_close(first["dV"].mT, first["out"])
    assert not first["out"].equal(second["out"])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_selective_checkpointing_that_keeps_our_op(device, packed, compiled):
    def contexts():
        return create_selective_checkpoint_contexts([ops.FORWARD, ops.PACKED_FORWARD])

    def attention(*inputs):
        options = {"use_reentrant": False, "preserve_rng_state": False, "context_fn": contexts}
        return checkpoint(dropping, *inputs, packed, **options)

    torch.compiler.reset()
    if compiled:
        attention = torch.compile(attention, fullgraph=True, backend="aot_eager")
    assert_both_passes_drop_alike(attention, device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", "inductor"])
@pytest.mark.parametrize("budget", [0.0, 0.05, 0.5])
def test_compiled_under_a_memory_budget(device, backend, budget):
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(dropping, fullgraph=budget > 0, backend=backend)
        assert_both_passes_drop_alike(compiled, device)


@pytest.mark.gpu
def test_compiled_into_cuda_graphs():
    torch.compiler.reset()
    compiled = torch.compile(dropping, fullgraph=True, mode="reduce-overhead")
    query, key, _ = operands("cuda", 1, 2, 64, 64, dtype=torch.float32)
    identity = torch.eye(64, device="cuda").expand_as(query).contiguous()
    outs = []
    for _ in range(5):
        found = accuracy.results(compiled, [query, key, identity], identity)
        torch.testing.assert_close(found["dV"].mT, found["out"])
        outs.append(found["out"].clone())
    assert not outs[-1].equal(outs[-2])


def test_each_replay_of_a_graph_draws_anew(gpu):
    query, key, _ = operands(gpu, 1, 2, 128, 128)
    identity = torch.eye(128, device=gpu).bfloat16().expand_as(query)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = accuracy.results(cute_attn.sdpa, [query, key, identity], identity, dropout_p=0.1)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(found["out"] == 0)
        assert masks[-1].equal(found["dV"].mT == 0)
        assert 0.09 < masks[-1].float().mean() < 0.11
    assert not masks[0].equal(masks[1])
