"""The ops under torch's transforms and tools."""

import pytest
import torch
from support import operands, ours

import cute_attn
from cute_attn import accuracy, ops


@pytest.mark.parametrize("dim", [32, 20])
def test_opcheck(device, dim):
    inputs = operands(device, 2, 4, 33, dim, 47, 16, 2)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs]
    torch.library.opcheck(ops.forward, (*inputs, 0.2, True, 0), atol=1e-5, rtol=2**-7)


def test_gradcheck():
    inputs = [x.requires_grad_() for x in operands("cpu", 1, 2, 5, 4, 6, 3, 1, torch.float64)]
    assert torch.autograd.gradcheck(lambda *x: cute_attn.sdpa(*x, is_causal=True), inputs)


def test_double_backward_is_refused(device):
    query, key, value = (x.requires_grad_() for x in operands(device, 1, 1, 8, 16))
    out = cute_attn.sdpa(query, key, value)
    (grad,) = torch.autograd.grad(out.sum(), query, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        grad.sum().backward()


def test_cuda_graph_replays_on_new_data(gpu):
    inputs = operands(gpu, 4, 16, 1000, 64)
    grad_out = torch.randn_like(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = accuracy.results(cute_attn.sdpa, inputs, grad_out, is_causal=True)
    for _ in range(3):
        for x in inputs:
            x.normal_()
        graph.replay()
        expected = ours(inputs, grad_out, is_causal=True)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=2**-7)
