"""Dropout: its rate, its randomness, and that the backward drops the same weights."""

import pytest
import torch
from support import assert_accurate, assert_same, dropout_gains, operands, ours
from torch.utils.checkpoint import checkpoint

import cute_attn
from cute_attn import accuracy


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
