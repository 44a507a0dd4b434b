"""`kvcache_sdpa`, and short queries in `sdpa`."""

import pytest
import torch
from serving import ints
from support import (
    additive,
    assert_accurate,
    assert_near_exact,
    assert_same,
    new_memory_is_nan,
    operands,
    patchy_mask,
)

import cute_attn
from cute_attn import accuracy, library
from cute_attn._call import OPEN, Call
from cute_attn._ops import attention as ops

KINDS = [(torch.bfloat16, dim) for dim in (36, 64, 128, 160, 256, 576, 320)]
KINDS += [(torch.float16, 128), (torch.float32, 64)]


def filled(tensor, lengths):
    """A cache that holds these many rows of each entry, and NaN beyond."""
    rows = torch.arange(tensor.shape[2], device=tensor.device)[:, None]
    return tensor.where(rows < lengths[:, None, None, None], torch.nan)


def in_pages(caches, page_size):
    """Shuffled among unused pages of NaN, in the memory order (page, row, head, dim)."""
    batch, _, capacity, _ = caches[0].shape
    count = batch * capacity // page_size
    table = torch.randperm(count + 3, device=caches[0].device)[:count]
    paged = []
    for cache in caches:
        pages = cache.transpose(1, 2).unflatten(1, (-1, page_size)).flatten(0, 1)
        pool = pages.new_full((count + 3, *pages.shape[1:]), torch.nan)
        paged.append(pool.index_copy(0, table, pages).transpose(1, 2))
    return *paged, table.view(batch, -1).int()


def one_by_one(query, key, value, lengths, dtype, alibi_slopes=None, **options):
    options = {"is_causal": True, "causal_align": "bottom_right", "enable_gqa": True} | options
    parts = [
        accuracy.unfused(
            *(x.to(dtype) for x in (query[i], key[i, :, :length], value[i, :, :length])),
            alibi_slopes=None if alibi_slopes is None else alibi_slopes[i],
            return_lse=True,
            **options,
        )
        for i, length in enumerate(lengths)
    ]
    return dict(zip(("out", "lse"), map(torch.stack, zip(*parts, strict=True)), strict=True))


def assert_as_one_by_one(results, inputs, lengths, **options):
    found = dict(zip(("out", "lse"), results, strict=True))
    exact, baseline = (
        one_by_one(*inputs, lengths, dtype, **options) for dtype in (torch.float64, inputs[0].dtype)
    )
    assert_near_exact(found, exact, baseline)


def assert_cached(inputs, lengths, appended=0, page_size=None, **options):
    query, key, value = inputs
    before = ints(lengths, query.device)
    caches, table = [filled(x, before) for x in (key, value)], None
    if page_size:
        *caches, table = in_pages(caches, page_size)
    fresh = {
        name: torch.stack([x[i, :, n : n + appended] for i, n in enumerate(lengths)])
        for name, x in (("key", key), ("value", value))
        if appended
    }
    with new_memory_is_nan():
        found = cute_attn.kvcache_sdpa(
            query, *caches, before, block_table=table, return_lse=True, **fresh, **options
        )
    assert before.tolist() == lengths
    assert_as_one_by_one(found, inputs, [n + appended for n in lengths], **options)
    for cache, whole in zip(caches, (key, value), strict=True):
        held = cache[table].transpose(1, 2).flatten(2, 3) if page_size else cache
        assert held.nan_to_num(7).equal(filled(whole, before + appended).nan_to_num(7))


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("queries", [1, 5, 150])
def test_append_and_attend(device, dtype, dim, page_size, queries):
    inputs = operands(device, 5, 8, queries, dim, 960, kv_heads=2, dtype=dtype)
    assert_cached(inputs, [0, 127, 256, 700, 960 - queries], queries, page_size)


@pytest.mark.parametrize("page_size", [1, 24, 100, 600])
def test_page_sizes(device, page_size):
    assert_cached(operands(device, 3, 8, 2, 64, 1200, 128, 2), [0, 1200, 601], 0, page_size)


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
@pytest.mark.parametrize("queries", [3, 40])
def test_every_option(device, dtype, dim, queries):
    assert_cached(
        operands(device, 3, 12, queries, dim, 2000, kv_heads=2, dtype=dtype),
        [0, 1900, 333],
        2,
        16,
        is_causal=queries == 3,
        window=(900, None),
        softcap=4.0,
        scale=0.07,
        alibi_slopes=torch.rand(3, 12, device=device) / 300,
        sinks=torch.randn(12, device=device),
    )


def test_more_tiles_than_the_card_runs_at_once(any_card):
    lengths = torch.randint(600, (70,)).tolist()
    assert_cached(operands(any_card, 70, 16, 1, 256, 608, kv_heads=8), lengths, 1, 32)


def test_caches_of_any_strides(device):
    query, key, value = inputs = operands(device, 2, 4, 1, 64, 90, kv_heads=2)
    lengths = ints([50, 50], device)
    caches = [filled(x, lengths).mT.contiguous().mT for x in (key, value)]
    fresh = {"key": key[:, :, 50:51], "value": value.mT.contiguous().mT[:, :, 50:51]}
    found = cute_attn.kvcache_sdpa(query, *caches, lengths.long(), return_lse=True, **fresh)
    assert_as_one_by_one(found, inputs, [51, 51])
    assert caches[1][:, :, :51].equal(value[:, :, :51])


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "dim"), [KINDS[2], KINDS[-3], KINDS[-1]], ids=str)
@pytest.mark.parametrize("paged", [False, True])
def test_out_of_range(device, dtype, dim, paged):
    """Lengths are clamped, what does not fit is dropped, and a missing page reads as zeros."""
    query, key, value = operands(device, 4, 4, 2, dim, 160, kv_heads=1, dtype=dtype)
    caches, table = [key.clone(), value.clone()], None
    fresh = torch.randn_like(key[:, :, :2])
    for tensor in (key, value):
        tensor[0, :, :2], tensor[2, :, 159], tensor[3, :, 40:42] = (
            fresh[0],
            fresh[2, :, 0],
            fresh[3],
        )
    if paged:
        *caches, table = in_pages(caches, 16)
        table[1, 1], table[3, 2] = -1, len(caches[0])
        for tensor in (key, value):
            tensor[1, :, 16:32], tensor[3, :, 32:48] = 0, 0
    lengths = ints([-7, 2**31 - 1, 159, 40], device)
    found = cute_attn.kvcache_sdpa(
        query, *caches, lengths, key=fresh, value=fresh, block_table=table, return_lse=True
    )
    assert_as_one_by_one(found, (query, key, value), [2, 160, 160, 42])


def test_one_graph_serves_growing_lengths(gpu):
    query, key, value = inputs = operands(gpu, 2, 16, 1, 128, 4096, kv_heads=2)
    lengths = ints([1, 1], gpu)
    *caches, table = in_pages([key, value], 16)

    def step():
        return cute_attn.kvcache_sdpa(query, *caches, lengths, block_table=table, return_lse=True)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    for now in ([2, 129], [700, 130], [4096, 2049]):
        lengths.copy_(ints(now, gpu))
        graph.replay()
        assert_as_one_by_one(found, inputs, now)


def test_compile(device):
    def step(query, key_cache, value_cache, lengths):
        fresh = query[:, :2]
        return cute_attn.kvcache_sdpa(
            query, key_cache, value_cache, lengths, key=fresh, value=fresh
        )

    torch.compiler.reset()
    inputs = [*operands(device, 2, 4, 1, 32, 64, kv_heads=2), ints([5, 40], device)]
    copies = [x.clone() for x in inputs]
    assert_same(torch.compile(step, fullgraph=True, backend="aot_eager")(*copies), step(*inputs))
    assert_same(copies, inputs)
    call = Call(*inputs[:3], *[None] * 4, 0.2, 0.0, 0.0, OPEN, 0, True, None, 0)
    torch.library.opcheck(ops.CACHED, (inputs[3], None, *[inputs[0][:, :2].clone()] * 2, *call))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"value": None}, "both key and value"),
        (
            {"key": torch.zeros(2, 2, 1, 9)},
            r"key has shape \(2, 2, 1, 9\); it takes \(2, 2, 1, 8\)",
        ),
        ({"value": torch.zeros(2, 2, 1, 8).half()}, r"value torch\.float16"),
        ({"key_cache": torch.zeros(3, 2, 16, 8)}, "batch, K/V heads, capacity"),
        (
            {"value_cache": torch.zeros(1, 2, 16, 8).expand(2, -1, -1, -1)},
            "value_cache is expanded",
        ),
        ({"cache_seqlens": 3}, "cache_seqlens must be a tensor"),
        ({"cache_seqlens": torch.tensor([3])}, r"cache_seqlens has shape \(1,\)"),
        ({"block_table": torch.zeros(3, 1).int()}, r"block_table has shape.*\(2, any\)"),
        ({"query": torch.zeros(2, 4, 1, 8, requires_grad=True)}, "query requires one"),
        ({"window": (-1, 0)}, "window is"),
    ],
)
def test_mistakes_leave_the_cache_alone(wrong, message):
    arguments = {"query": torch.ones(2, 4, 1, 8), "cache_seqlens": torch.tensor([3, 4])}
    arguments |= {name: torch.ones(2, 2, 1, 8) for name in ("key", "value")}
    arguments |= {name: torch.zeros(2, 2, 16, 8) for name in ("key_cache", "value_cache")}
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        cute_attn.kvcache_sdpa(**arguments | wrong)
    assert not arguments["key_cache"].any()


@pytest.mark.parametrize("queries", [1, 4, 17, 33])
@pytest.mark.parametrize("group", [1, 3, 8, 20])
def test_short_queries_in_sdpa(gpu, queries, group):
    inputs = operands(gpu, 2, 2 * group, queries, 128, 5000, kv_heads=2)
    options = {"enable_gqa": True, "is_causal": True, "causal_align": "bottom_right"}
    plan = cute_attn.explain(*inputs, **options).forward
    # Splitting the keys pays only where most SMs would have no block.
    sms = torch.cuda.get_device_properties().multi_processor_count
    assert "decode" in plan.kernel and (plan.splits > 1 or plan.blocks > sms / 2)
    assert_accurate(inputs, **options)
    for shape in [(2, 1, 1, 5000), (2 * group, queries, 5000)]:
        mask = patchy_mask(shape, gpu)
        assert_accurate(inputs, attn_mask=mask, **options)
        assert_accurate(inputs, attn_mask=additive(mask, torch.float32), **options)


def test_splits_of_unlike_magnitude(gpu):
    inputs = operands(gpu, 1, 32, 2, 64, 4000, kv_heads=4)
    mask = torch.zeros(2, 4000, device=gpu)
    mask[0], mask[1, 1000:] = torch.finfo(mask.dtype).min, -400
    assert cute_attn.explain(*inputs, mask, enable_gqa=True).forward.splits > 1
    out = assert_accurate(inputs, attn_mask=mask, enable_gqa=True)[0]
    torch.testing.assert_close(out[:, ::8, 0], inputs[2].mean(2), atol=1e-3, rtol=2**-7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel",
    ["sm80_decode", "sm80_block_decode", pytest.param("sm90_decode", marks=pytest.mark.hopper)],
)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    ("queries", "group"), [(1, 16), (1, 71), (2, 128), (3, 24), (5, 12), (8, 33)]
)
def test_heads_that_share_a_warp(kernel, queries, group, dim):
    inputs = operands("cuda", 3, 2 * group, queries, dim, 704, kv_heads=2)
    sinks = 3 * torch.randn(2 * group, device="cuda")
    with library.restricted(f"{kernel}|backward"):
        assert_cached(inputs, [700, 9, 333], page_size=16, window=(200, 0), sinks=sinks)
        mask = patchy_mask((3, 1, queries, 704), "cuda")
        options = {"enable_gqa": True, "is_causal": True, "causal_align": "bottom_right"}
        assert_accurate(inputs, attn_mask=mask, softcap=3.0, **options)
        assert_accurate(inputs, attn_mask=torch.randn_like(mask, dtype=torch.bfloat16), **options)
