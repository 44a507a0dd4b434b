"""Making a SparseMask, and what it tells about itself."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import Largest, patchy_mask
from torch.nn.attention import flex_attention as flex

from cute_attn import SparseMask, UnsupportedError
from cute_attn._sparse import layout

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def stored_bytes(mask):
    return sum(x.untyped_storage().nbytes() for x in (mask.blocks, mask.patterns))


@on_each_device
@pytest.mark.parametrize("size", [(128, 128), (64, 64), (16, 48), (384, 16)], ids=str)
@pytest.mark.parametrize("leading", [(), (3,), (2, 1), (1, 3), (2, 1, 3)], ids=str)
def test_from_blocks(device, size, leading):
    keep = torch.rand(*leading, 5, 3, device=device).mT < 0.5
    mask = SparseMask.from_blocks(keep, size)
    expected = keep.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)
    assert mask.shape == expected.shape and mask.block_size == size and mask.device == keep.device
    assert mask.density == pytest.approx(keep.float().mean().item())
    keep.logical_not_()  # The mask has a copy.
    assert mask.to_dense().equal(expected)


@pytest.mark.parametrize("size", [32, [32, 32], np.int64(32), (torch.tensor(32), 32)], ids=repr)
def test_ways_to_give_a_block_size(size):
    assert SparseMask.from_blocks(torch.eye(2).bool(), size).block_size == (32, 32)


@on_each_device
@pytest.mark.parametrize(
    "shape",
    [(2, 3, 300, 592), (2, 1, 1, 592), (3, 300, 1), (64, 128), (65, 17), (1, 1), (2, 1, 2, 70, 70)],
    ids=str,
)
@pytest.mark.parametrize("kind", ["patchy", "random", "transposed"])
def test_from_dense(device, shape, kind):
    dense = (
        patchy_mask(shape, device) if kind == "patchy" else torch.rand(shape, device=device) < 0.5
    )
    dense = dense.mT.contiguous().mT if kind == "transposed" else dense
    mask = SparseMask.from_dense(dense)
    assert mask.shape == shape and mask.to_dense().equal(dense)


@pytest.mark.parametrize("shape", [(), (70,), (0, 2, 5, 5), (2, 0, 70), (2, 70, 0)], ids=str)
def test_few_dims_and_empty_ones(shape):
    dense = torch.rand(shape) < 0.5
    mask = SparseMask.from_dense(dense)
    assert mask.to_dense().equal(torch.atleast_2d(dense)) and "density" in str(mask)


def test_partial_blocks_in_several_chunks(monkeypatch):
    monkeypatch.setattr(layout, "_SCORES_PER_CHUNK", 3 * 64 * 64)
    dense = patchy_mask((2, 700, 900), "cpu")
    assert SparseMask.from_dense(dense).to_dense().equal(dense)


def test_only_partial_blocks_have_bits():
    """The last blocks overhang, and are open or hidden all the same."""
    length, count = 64 * 20 + 5, 21
    causal = torch.ones(length, length, dtype=torch.bool).tril()
    mask = SparseMask.from_dense(causal.expand(8, 12, -1, -1))
    assert stored_bytes(mask) == 4 * count**2 + (2 + count) * 64 * 64 // 8
    assert mask.density == pytest.approx((count + 1) / (2 * count))


def test_a_video_sized_mask_is_never_dense():
    length, count = 115_200, 900
    offsets = torch.arange(count)[:, None] - torch.arange(count)
    with Largest() as largest:
        whole = SparseMask.from_blocks((offsets.abs() < 40).expand(2, 24, -1, -1), 128)
    assert whole.shape[2:] == (length, length) and largest.allocated_bytes <= 8 * count**2

    def listed(keep):
        return keep.sum(-1).int(), keep.argsort(dim=-1, descending=True).int()

    offsets = offsets[None, None]
    causal = flex.BlockMask.from_kv_blocks(
        *listed(offsets == 0), *listed(offsets > 0), mask_mod=lambda b, h, i, j: j <= i
    )
    with Largest() as largest:
        mask = SparseMask.from_flex(causal)
    assert largest.allocated_bytes < length**2 // 64
    assert stored_bytes(mask) == 4 * count**2 + (2 + count) * 128 * 128 // 8


def mask_mods(device, queries, keys):
    document = torch.arange(max(queries, keys), device=device) // 170
    of_queries, of_keys = document[:queries].clone(), document[:keys].clone()
    lengths = torch.tensor([90, keys], device=device)
    return {
        "causal": lambda b, h, i, j: j <= i,
        "by head": lambda b, h, i, j: (i - j).abs() < 40 + 150 * h,
        "padding": lambda b, h, i, j: j < lengths[b],
        "documents": flex.and_masks(
            lambda b, h, i, j: of_queries[i] == of_keys[j], lambda b, h, i, j: j <= i
        ),
        "everything": flex.noop_mask,
        "nothing": lambda b, h, i, j: i < 0,
    }


@on_each_device
@pytest.mark.parametrize("size", [128, (64, 32), 1 << 10], ids=str)
@pytest.mark.parametrize("name", mask_mods("cpu", 1, 1))
def test_from_flex(device, name, size):
    sizes = 2, 3, 300, 421
    mask_mod = mask_mods(device, *sizes[2:])[name]
    mask = SparseMask.from_flex(flex.create_block_mask(mask_mod, *sizes, device, BLOCK_SIZE=size))
    assert mask.to_dense().equal(flex.create_mask(mask_mod, *sizes, device))


def test_a_mask_mod_counts_in_partial_blocks_alone():
    """Entries past a row's count mean nothing, and a list may be narrower than the row."""

    def lists(counts, indices):
        return [torch.tensor(x, dtype=torch.int32)[None, None] for x in (counts, indices)]

    block_mask = flex.BlockMask.from_kv_blocks(
        *lists([1, 2], [[2, 1], [0, 3]]),
        *lists([1, 0], [[0, 999], [1, -1]]),
        BLOCK_SIZE=16,
        mask_mod=lambda b, h, i, j: (j % 2 == 0) & (j < 48),
        seq_lengths=(32, 64),
        compute_q_blocks=False,
    )
    expected = torch.zeros(32, 64, dtype=torch.bool)
    expected[:16, :16] = expected[:16, 32:48:2] = expected[16:, :16:2] = True
    mask = SparseMask.from_flex(block_mask)
    assert mask.to_dense().equal(expected[None, None])
    assert mask.draw() == "# . + .\n+ . . ."


def test_a_block_mask_without_full_blocks_or_a_mask_mod():
    counts, indices = torch.tensor([1, 2]).int(), torch.tensor([[1, 0], [0, 1]]).int()
    mask = SparseMask.from_flex(flex.BlockMask.from_kv_blocks(counts, indices))
    assert mask.shape == (1, 1, 256, 256) and mask.draw() == ". #\n# #"


def test_text():
    dense = torch.ones(2, 3, 256, 256, dtype=torch.bool).tril()
    dense[1, 2] = False
    mask = SparseMask.from_dense(dense)
    header = "SparseMask(shape=(2, 3, 256, 256), block_size=(64, 64), density=52.1%, device='cpu')"
    assert repr(mask) == header
    assert str(mask).splitlines() == [header, "+ . . .", "# + . .", "# # + .", "# # # +"]
    assert mask.draw(1, width=2) == "+ .\n# +" and mask.draw(1, 2, width=3) == ". .\n. ."
    with pytest.raises(IndexError, match="too many"):
        mask.draw(0, 0, 0)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_moves(device):
    dense = patchy_mask((2, 300, 592), "cpu")
    moved = SparseMask.from_dense(dense).to(device, non_blocking=True)
    assert moved.device.type == moved.to_dense().device.type == device and device in str(moved)
    assert moved.shape == dense.shape
    assert device == "meta" or moved.to("cpu").to_dense().equal(dense)


def test_it_is_copied_and_sent_to_workers():
    dense = patchy_mask((2, 300, 592), "cpu")
    mask = SparseMask.from_dense(dense)
    for same in (copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert same.to_dense().equal(dense)


KEEP = torch.ones(1, 1, 2, 2, dtype=torch.bool)


def causal_blocks(size):
    return flex.create_block_mask(lambda b, h, i, j: j <= i, 1, 1, 96, 96, "cpu", BLOCK_SIZE=size)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: SparseMask.from_blocks(KEEP.long(), 64), TypeError, r"keep.*not torch\.int64"),
        (lambda: SparseMask.from_blocks([[True]], 64), TypeError, "keep.*not list"),
        (lambda: SparseMask.from_blocks(KEEP[0, 0, 0], 64), ValueError, r"shape \(2,\)"),
        (lambda: SparseMask.from_blocks(KEEP, (64, 24)), ValueError, "multiple of 16"),
        (lambda: SparseMask.from_blocks(KEEP, 0), ValueError, "block_size is 0"),
        (lambda: SparseMask.from_blocks(KEEP, (64,) * 3), ValueError, r"takes \(rows, keys\)"),
        (lambda: SparseMask.from_blocks(KEEP, 64.0), TypeError, "block_size must be an int"),
        (lambda: SparseMask.from_dense(KEEP.float()), TypeError, r"mask.*not torch\.float32"),
        (lambda: SparseMask.from_flex(KEEP), TypeError, "must be a BlockMask, not Tensor"),
        (lambda: SparseMask.from_flex(causal_blocks(24)), UnsupportedError, "multiples of 16"),
        (lambda: SparseMask.from_flex(causal_blocks(32)[:, :, 1:]), ValueError, "for 96 queries"),
    ],
)
def test_mistakes(make, kind, message):
    with pytest.raises(kind, match=message):
        make()
