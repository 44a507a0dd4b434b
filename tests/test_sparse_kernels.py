"""Sparse masks in each variant that reads them, and at full size."""

import pytest
import torch
from support import (
    assert_accurate,
    assert_within_rule,
    named_results,
    only,
    operands,
    patchy_mask,
    peak_bytes,
    random_blocks,
    required_options,
)
from variants import OF_SDPA, inputs_for, plain_mask, tileable_bias

import cute_attn
from cute_attn import SparseMask, accuracy
from cute_attn._api.attention import bind
from cute_attn._api.options import Options
from cute_attn._ops import attention as ops

pytestmark = pytest.mark.gpu

PLAIN = [x for x in OF_SDPA if plain_mask(x.values[0]) in ("bool_mask", "bias")]
GENERAL = [x for x in OF_SDPA if x.values[0]["general"]]


def sparse_masks(heads, queries, keys):
    """Partial blocks, and whole ones whose edges lie inside tiles."""
    dense = patchy_mask((2, 1, queries, keys), "cuda")
    yield SparseMask.from_dense(dense), dense
    yield random_blocks("cuda", (heads,), queries, keys, (48, 16))


@pytest.mark.parametrize("variant", PLAIN + GENERAL)
def test_lengths_around_tile_edges(variant):
    rows, columns = variant["queries"], variant["keys"]
    with only(variant):
        for lengths in [(rows + 1, columns - 1), (3, 3 * columns + 5), (777, 777)]:
            inputs = inputs_for(variant, 32, *lengths)
            sizes = 32, inputs[0].shape[2], inputs[1].shape[2]
            for is_second, (mask, dense) in enumerate(sparse_masks(*sizes)):
                options = required_options(variant, inputs) | {"is_causal": bool(is_second)}
                if variant["general"] and is_second:
                    bias = torch.randn(sizes).to(inputs[0]).requires_grad_()
                    options |= {"bias": bias, "deterministic": True}
                if plain_mask(variant) == "bias":
                    options["bias"] = tileable_bias(inputs)
                assert_accurate(inputs, attn_mask=dense, sparse=mask, enable_gqa=True, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("variant", PLAIN)
def test_wrong_numbers_reach_outside_no_tensor(variant):
    """They count as the last pattern, which here is the open one."""
    inputs = inputs_for(variant, 2, 300, 400)
    mask, dense = random_blocks("cuda", (2,), 300, 400, (64, 32))
    mask.blocks.mul_(torch.randint_like(mask.blocks, -(2**30), 2**30) | 1)
    options = {"bias": tileable_bias(inputs)} if plain_mask(variant) == "bias" else {}
    with only(variant):
        assert_accurate(inputs, attn_mask=dense, sparse=mask, enable_gqa=True, **options)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 16), (24, 1)])
def test_rows_of_very_different_lengths(gpu, heads, kv_heads, deterministic):
    """The call is long enough for its work tiles to be sorted."""
    inputs = operands(gpu, 1, heads, 4200, 128, kv_heads=kv_heads)
    keep = torch.rand(heads, 33, 33, device=gpu) < 0.1
    keep[:, 2] = keep[..., 30] = True
    keep[:, 7] = False
    mask = SparseMask.from_blocks(keep, 128)
    dense = mask.to_dense()[..., :4200, :4200]
    options = {"enable_gqa": True, "deterministic": deterministic}
    assert_accurate(inputs, attn_mask=dense, sparse=mask, **options)


def test_a_video_stays_within_the_memory_bound():
    heads, tokens, size = 4, 115_200, 128
    inputs = operands("cuda", 1, heads, tokens, 128)
    index = torch.arange(tokens // size, device="cuda")
    keep = (index[:, None] // 4 == index // 4).repeat(heads, 1, 1)
    mask = SparseMask.from_blocks(keep, size)
    found = {}
    peak = peak_bytes(
        lambda: found.update(accuracy.results(cute_attn.sdpa, inputs, inputs[0], attn_mask=mask))
    )
    # That is the four results, dQ in fp32, and 64 MiB for the statistics and the skip list.
    assert peak < (4 + 2) * inputs[0].nbytes + (64 << 20)
    last = [x[:, :, -4 * size :] for x in inputs]
    assert_within_rule({name: x[:, :, -4 * size :] for name, x in found.items()}, last, last[0])


def test_a_bool_mask_beside_a_bias_hides_nan(gpu):
    inputs = operands(gpu, 2, 3, 200, 64, 300)
    options = {"attn_mask": torch.arange(300, device=gpu) < 170, "bias": inputs[0][..., :1]}
    expected = named_results(inputs, None, **options)["out"]
    inputs[1][:, :, 170:] = torch.nan
    assert named_results(inputs, None, **options)["out"].equal(expected)


def test_the_op_checks_its_own_arguments():
    inputs = operands("cuda", 2, 2, 100, 64)
    mask, dense = random_blocks("cuda", (2, 2), 100, 100, (32, 32))
    call, (blocks, patterns), _ = bind(*inputs, mask, Options())
    for sparsity, message in [
        ((blocks[..., :3], patterns), "blocks's shape"),
        ((blocks.mT, patterns), "contiguous blocks"),
        ((blocks, patterns[:1]), "at least two patterns"),
        ((blocks.cpu(), patterns), "blocks is not on"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.SPARSE_FORWARD(*sparsity, *call)
    with pytest.raises(RuntimeError, match="only a float mask"):
        ops.SPARSE_FORWARD(blocks, patterns, *call._replace(mask=dense))


@pytest.mark.parametrize("variant", [x for x in PLAIN if x.values[0]["pass"] == "backward"])
def test_split_walks(variant):
    inputs = operands("cuda", 1, 4, 5000, variant["dim"], 300, kv_heads=1)
    mask, dense = random_blocks("cuda", (4,), 5000, 300, (64, 64))
    options = {"enable_gqa": True}
    if plain_mask(variant) == "bias":
        options["bias"] = tileable_bias(inputs)
    with only(variant):
        assert cute_attn.explain(*inputs, mask, **options).backward.splits > 4
        assert_accurate(inputs, attn_mask=dense, sparse=mask, **options)
