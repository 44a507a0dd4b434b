"""What the ops on a sparse mask are given, and what a call keeps for its backward."""

import pytest
import torch
from support import Largest, operands, patchy_mask
from torch.utils.flop_counter import FlopCounterMode

import cute_attn
from cute_attn import SparseMask, accuracy
from cute_attn._api.attention import bind
from cute_attn._api.options import Options
from cute_attn._ops import attention as ops
from cute_attn._ops.to_sparse import TO_SPARSE, to_sparse


@pytest.mark.parametrize(
    "shape", [(2, 3, 300, 592), (130, 65), (5, 1, 100), (64, 1), (7,)], ids=str
)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "unaligned"])
def test_to_sparse(device, shape, layout):
    dense = patchy_mask((1, *shape[:-1], shape[-1] + 1), device)[0][..., 1:]
    if layout == "contiguous":
        dense = dense.contiguous()
    if layout == "transposed":
        dense = dense.transpose(0, -1).contiguous().transpose(0, -1)
    expected = SparseMask.from_dense(dense)
    found = SparseMask(*to_sparse(dense), expected.lengths)
    assert found.blocks.clamp(max=2).equal(expected.blocks.clamp(max=2))
    assert found.patterns[found.blocks].equal(expected.patterns[expected.blocks])


def test_opcheck(device):
    inputs = [x.requires_grad_() for x in operands(device, 2, 4, 70, 32, 130, 16, 2)]
    mask = torch.rand(2, 1, 70, 130, device=device) < 0.5
    bias = torch.randn(4, 1, 130, device=device, requires_grad=True)
    call, sparsity, _ = bind(*inputs, mask, Options(enable_gqa=True, deterministic=True), bias)
    torch.library.opcheck(TO_SPARSE, (mask[:, 0],))
    torch.library.opcheck(ops.SPARSE_FORWARD, (*sparsity, *call))
    call = [x.detach() if isinstance(x, torch.Tensor) else x for x in call]
    out, lse = ops.SPARSE_FORWARD(*sparsity, *call)
    torch.library.opcheck(ops.SPARSE_BACKWARD, (*sparsity, out, None, out, lse, True, *call))


def test_triangle_attention_makes_nothing_larger_than_its_inputs():
    n = 1024
    inputs = [torch.empty(1, n, 4, n, 32, device="meta", requires_grad=True) for _ in range(3)]
    mask = torch.empty(1, n, 1, 1, n, dtype=torch.bool, device="meta")
    bias = torch.empty(1, 1, 4, n, n, device="meta", requires_grad=True)
    with Largest() as largest:
        cute_attn.sdpa(*inputs, mask, bias=bias).sum().backward()
    assert largest.numel == inputs[0].numel()


def test_a_video_makes_nothing_larger_than_its_inputs():
    inputs = [x.requires_grad_() for x in operands("meta", 1, 24, 115_200, 128)]
    keep = torch.empty(1, 24, 900, 900, dtype=torch.bool, device="meta")
    with Largest() as largest:
        cute_attn.sdpa(*inputs, SparseMask.from_blocks(keep, 128)).sum().backward()
    assert largest.numel == inputs[0].numel()


def test_flops_count_as_under_a_dense_mask():
    inputs = operands("cpu", 2, 3, 40, 16, 90)
    mask = SparseMask.from_dense(torch.rand(40, 90) < 0.5)
    with FlopCounterMode(display=False) as counter:
        accuracy.results(cute_attn.sdpa, inputs, inputs[0], attn_mask=mask)
    assert counter.get_total_flops() == 7 * 2 * (2 * 3 * 40 * 90 * 16)
