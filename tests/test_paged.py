"""`paged_sdpa`, and FP8 caches."""

import pytest
import torch
from serving import FP8, Step, bits, ints, require_kernel
from support import VARIANTS, assert_same, new_memory_is_nan, only, peaked, sink_like
from torch.utils.flop_counter import FlopCounterMode

import cute_attn

# A prefill, a later chunk, a draft, single tokens, and sequences without queries.
MIXED = [(150, 150), (1, 2500), (0, 0), (37, 1300), (5, 700), (1, 1), (0, 90), (1, 129)]
KINDS = [{"dim": dim} for dim in (36, 64, 128, 256, 512)]
KINDS += [{"dim": 192, "dim_v": 128, "dtype": torch.float16}, {"dtype": torch.float32}]
MLA = {"dim": 576, "dim_v": 512, "heads": 16, "kv_heads": 1, "latent": True}
DECODERS = [
    pytest.param(x, id=x["name"])
    for x in VARIANTS
    if x["decodes"] and "only_dense" not in x["features"]
]


def descales(device, sequences, kv_heads=2):
    return tuple(torch.rand(2, sequences, kv_heads, device=device) / 8 + 0.02)


def every_option(device, sequences, heads=8):
    return {
        "window": (900, None),
        "softcap": 4.0,
        "scale": 0.07,
        "alibi_slopes": torch.rand(sequences, heads, device=device) / 300,
        "sinks": torch.randn(heads, device=device),
    }


def step_for(variant, lengths, heads=12, **rest):
    if "latent" in variant["features"]:
        return Step.of("cuda", lengths, **MLA | {"heads": heads} | rest)
    dtype = torch.float32 if variant["fp32"] else rest.pop("dtype", torch.bfloat16)
    rest.pop("dtype", None)
    if "only_fp8" in variant["features"]:
        rest["stored"] = FP8
    return Step.of("cuda", lengths, heads, dim=variant["dim"], dtype=dtype, **rest)


@pytest.mark.parametrize("kind", [*KINDS, MLA], ids=str)
@pytest.mark.parametrize("appends", [False, True])
def test_mixed_batch(request, device, kind, appends):
    require_kernel(request, kind)
    Step.of(device, MIXED, **kind).check(appends)


@pytest.mark.parametrize("is_causal", [False, True])
def test_every_option(device, is_causal):
    Step.of(device, MIXED).check(True, is_causal=is_causal, **every_option(device, len(MIXED)))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", DECODERS)
def test_each_variant(variant):
    with only(variant):
        sinks = torch.randn(12, device="cuda")
        step_for(variant, MIXED).check(True, window=(1000, 0), sinks=sinks)
        step_for(variant, [(1, 9000), (2, 30)], page_size=64, dtype=torch.float16).check()
        step_for(variant, [(3, 333), (70, 200)], heads=142, page_size=5).check()
        if variant["general"]:
            step_for(variant, MIXED).check(**every_option("cuda", len(MIXED), 12))
        if not variant["fp32"]:
            kv_heads = 1 if "latent" in variant["features"] else 2
            of_keys, of_values = descales("cuda", len(MIXED), kv_heads)
            scales = (of_keys, of_keys if kv_heads == 1 else of_values)
            stored = None if variant["kernel"] == "sm80_decode" else FP8
            step_for(variant, MIXED, stored=stored, descales=scales).check(True)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("variant", [x for x in DECODERS if x.values[0]["general"]])
def test_each_kernel_stays_within_its_tensors(variant):
    with only(variant):
        step_for(variant, [(70, 140), (0, 3), (1, 1500)], heads=4).check(True)


@pytest.mark.parametrize("shape", [peaked, sink_like])
@pytest.mark.parametrize("score", [9, 23])
def test_one_key_dominates(device, shape, score):
    step = Step.of(device, [(150, 150), (40, 3000), (1, 3000)], dim=128)
    step.sequences = [
        [x[0] for x in shape([x[None] for x in one], score)] for one in step.sequences
    ]
    step.check()


@pytest.mark.parametrize("page_size", [1, 8, 24, 48, 256, 1000])
def test_page_sizes(device, page_size):
    Step.of(device, MIXED, dim=128, page_size=page_size).check(True)


@pytest.mark.parametrize("sequences", [33, 700])
def test_many_sequences(gpu, sequences):
    queries = torch.randint(4, (sequences,)).tolist()
    Step.of(gpu, [(n, n + 37 * (i % 11) ** 2) for i, n in enumerate(queries)]).check(True)


def test_the_tiles_of_each_card(any_card):
    Step.of(any_card, MIXED, dim=256).check(True)


@pytest.mark.parametrize("dim", [72, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fp8_cache(device, dim, dtype):
    scales = descales(device, len(MIXED))
    step = Step.of(device, MIXED, dim=dim, dtype=dtype, stored=FP8, descales=scales)
    step.sequences[0][2][0, -1, :2] = torch.tensor([6e4, -6e4])  # These saturate.
    step.check(True)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("descale", [None, 0.25])
def test_fp8_cache_in_kvcache_sdpa(device, paged, descale):
    scales = (descale and torch.full((3, 2), descale, device=device),) * 2
    lengths = [(2, 900), (2, 2), (2, 301)]
    step = Step.of(device, lengths, page_size=16 if paged else 900, stored=FP8, descales=scales)
    given = step.arguments(appends=True)
    query, key, value = (
        given[x].unflatten(0, (3, 2)).transpose(1, 2) for x in ("query", "key", "value")
    )
    table = given["block_table"]
    caches = [given[x] for x in ("key_cache", "value_cache")]
    caches = [(x if paged else bits(x)[table[:, 0]].view(FP8)).transpose(1, 2) for x in caches]
    out, lse = cute_attn.kvcache_sdpa(
        query, *caches, given["cache_seqlens"], key=key, value=value, return_lse=True,
        block_table=table if paged else None, k_descale=descale, v_descale=descale,
    )  # fmt: skip
    step.assert_gives((out.transpose(1, 2).flatten(0, 1), lse.transpose(0, 1).flatten(1)))


@pytest.mark.parametrize("kind", [{"dim": 128}, MLA], ids=["gqa", "mla"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_draft_mask(device, kind, is_causal):
    step = Step.of(device, [(7, 1030), (1, 400), (70, 130), (5, 5)], **kind)
    step.check(True, is_causal=is_causal, draft_mask=torch.rand(83, 70, device=device) < 0.4)


def test_pages_before_the_window_may_be_given_away(device):
    step = Step.of(device, [(1, 1000), (30, 700)], dim=128)
    given = step.arguments()
    for cache in (given["key_cache"], given["value_cache"]):
        cache[given["block_table"][:, : 570 // 16]] = torch.nan
    step.assert_gives(
        cute_attn.paged_sdpa(**given, window=(100, 0), return_lse=True), window=(100, 0)
    )


def test_tensors_as_engines_hold_them(device):
    step = Step.of(device, MIXED)
    given = step.arguments(appends=True)
    stacked = (
        torch.stack([given["key_cache"], given["value_cache"]], 1).transpose(2, 3).contiguous()
    )
    given["key_cache"], given["value_cache"] = stacked.transpose(2, 3).unbind(1)
    names = ("query", "key", "value")
    given |= zip(names, torch.cat([given[x] for x in names], 1).split([8, 2, 2], 1), strict=True)
    given |= {x: given[x].long() for x in ("cu_seqlens_q", "cache_seqlens", "block_table")}
    given["max_seqlen_q"] = torch.tensor(150, device=device)
    for width in (64, 67):
        buffer = given["query"].new_full((len(given["query"]), 10, width), 7)
        found = cute_attn.paged_sdpa(**given, out=buffer[:, 1:9, :64], return_lse=True)
        step.assert_gives((buffer[:, 1:9, :64], found[1]))
        assert found[0].data_ptr() == buffer[:, 1].data_ptr() and (buffer[:, ::9] == 7).all()


def test_no_tokens_and_no_keys(device):
    assert Step.of(device, [(0, 5)]).check(True)[0].shape == (0, 8, 64)
    assert not Step.of(device, [(3, 0), (1, 0)]).check()[0].any()


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", [{"dim": 128}, {"stored": FP8}, MLA], ids=["gqa", "fp8", "mla"])
def test_wrong_numbers_on_the_device(device, kind):
    """The CPU's version states what docs/api.md promises."""
    given = Step.of(device, [(40, 300)] * 5, **kind).arguments(appends=True)
    for name in ("key_cache", "value_cache"):
        given[name].copy_(given[name].float().nan_to_num(0.5))
    given["cu_seqlens_q"] = ints([3, 30, -5, 110, 130, 2**31 - 1], device)
    given["cache_seqlens"] = ints([-9, 100, 2**31 - 1, 290, 10], device)
    given["block_table"][2, 3], given["block_table"][3, 18] = 2**31 - 1, -(2**31)
    on_cpu = {name: x.cpu().clone() if torch.is_tensor(x) else x for name, x in given.items()}
    with new_memory_is_nan():
        out, lse = cute_attn.paged_sdpa(**given, return_lse=True)
    expected = cute_attn.paged_sdpa(**on_cpu, return_lse=True)
    torch.testing.assert_close((out.cpu(), lse.cpu()), expected, atol=2**-6, rtol=2**-7)
    assert bits(given["key_cache"]).cpu().equal(bits(on_cpu["key_cache"]))
    for strays in (slice(3), slice(70, 110), slice(170, 200)):
        assert not out[strays].any() and lse[:, strays].isneginf().all()


def test_one_graph_serves_all_lengths(gpu):
    """The graph has room for 300 tokens in 8 sequences, of up to 3000 keys."""
    pool = torch.zeros(2, 600, 16, 2, 64, dtype=torch.bfloat16, device=gpu)
    static = {"key_cache": pool[0], "value_cache": pool[1]}
    static |= {
        x: pool.new_zeros(300, 8 if x == "query" else 2, 64) for x in ("query", "key", "value")
    }
    static |= {"cu_seqlens_q": ints([0] * 9, gpu), "cache_seqlens": ints([0] * 8, gpu)}
    static["block_table"] = ints([[0] * 190] * 8, gpu)
    cute_attn.paged_sdpa(**static, max_seqlen_q=300)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = cute_attn.paged_sdpa(**static, max_seqlen_q=300, return_lse=True)
    for lengths in (MIXED, [(1, 3000)], [(300, 2000)], [(2, 50)] * 8):
        step, tokens = Step.of(gpu, lengths), sum(queries for queries, _ in lengths)
        static["cu_seqlens_q"].fill_(tokens)
        for name, x in step.arguments(appends=True).items():
            if name in static:
                static[name][tuple(map(slice, x.shape))] = x
        graph.replay()
        step.assert_gives((out[:tokens], lse[:, :tokens]))
        assert not out[tokens:].any()


def test_a_call_repeats_its_bits_and_waits_for_nothing(gpu):
    given = Step.of(gpu, MIXED * 5, dim=128).arguments()
    first = cute_attn.paged_sdpa(**given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [cute_attn.paged_sdpa(**given) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.equal(first) for x in later)


@pytest.mark.parametrize("latent", [False, True])
def test_compile(device, latent):
    def step(given):
        value_cache = given["key_cache"][..., :32] if latent else given["value_cache"]
        return cute_attn.paged_sdpa(**given | {"value_cache": value_cache}) * 2

    torch.compiler.reset()
    given = Step.of(device, [(20, 50), (1, 70)], dim_v=32, latent=latent).arguments(appends=True)
    copies = {name: x.clone() if torch.is_tensor(x) else x for name, x in given.items()}
    assert_same(torch.compile(step, fullgraph=True, backend="aot_eager")(copies), step(given))
    assert bits(copies["key_cache"]).equal(bits(given["key_cache"]))


def test_flop_count():
    given = Step.of("cpu", [(20, 50), (1, 70)]).arguments(appends=True)
    with FlopCounterMode(display=False) as counter:
        cute_attn.paged_sdpa(**given)
    assert counter.get_total_flops() == 4 * 8 * 64 * (20 * 50 + 70)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"query": torch.ones(1, 4, 3, 8)}, r"query is \(tokens, heads, dim\)"),
        ({"key_cache": torch.zeros(2, 2, 16, 8)}, "pages, page size, K/V heads"),
        ({"key": torch.ones(2, 2, 8)}, r"key has shape \(2, 2, 8\); it takes \(3, 2, 8\)"),
        ({"value": None}, "both key and value"),
        ({"value_cache": torch.zeros(2, 16, 2, 8).to(FP8)}, "value_cache torch.float8_e4m3fn"),
        ({"cu_seqlens_q": torch.tensor([0.0, 3.0])}, "cu_seqlens_q is torch.float32"),
        ({"cache_seqlens": torch.tensor([1, 2])}, r"cache_seqlens has shape \(2,\)"),
        ({"block_table": None}, "block_table must be a tensor"),
        ({"max_seqlen_q": -1}, "max_seqlen_q is -1"),
        ({"draft_mask": torch.ones(3, 3)}, "draft_mask is torch.float32"),
        ({"draft_mask": torch.ones(3, 2).bool()}, r"draft_mask has shape.*\(3, 3\)"),
        ({"k_descale": torch.ones(3)}, r"k_descale has shape.*\(1, 2\)"),
        ({"v_descale": "1"}, "v_descale must be a number"),
        ({"out": torch.ones(3, 4, 9)}, "out has shape"),
        ({"out": torch.ones(3, 4, 8).half()}, "out is torch.float16"),
        ({"out": torch.ones(1, 4, 8).expand(3, -1, -1)}, "out is expanded"),
        ({"key": torch.ones(3, 2, 8, requires_grad=True)}, "key requires one"),
    ],
)
def test_mistakes_leave_the_cache_alone(wrong, message):
    arguments = {"query": torch.ones(3, 4, 8), "max_seqlen_q": 3, "block_table": ints([[1]], "cpu")}
    arguments |= {"cu_seqlens_q": ints([0, 3], "cpu"), "cache_seqlens": ints([4], "cpu")}
    arguments |= {name: torch.ones(3, 2, 8) for name in ("key", "value")}
    arguments |= {name: torch.zeros(2, 16, 2, 8) for name in ("key_cache", "value_cache")}
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        cute_attn.paged_sdpa(**arguments | wrong)
    assert not arguments["key_cache"].any()
