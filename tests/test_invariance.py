"""`batch_invariant`: a token's results have the same bits, however it is computed."""

import pytest
import torch
from serving import FP8, Step, ints, require_kernel
from support import assert_accurate, operands, peaked, sink_like

import cute_attn
from cute_attn.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

KINDS = [{"dim": dim} for dim in (64, 80, 128, 256, 320)]
KINDS += [{"dim": 128, "dtype": torch.float16}, {"dim": 32, "dtype": torch.float32}]
KINDS += [{"dim": 576, "dim_v": 512, "kv_heads": 1, "latent": True}]
SHARED = {"batch_invariant": True, "return_lse": True}


def option_sets(device):
    slopes, sinks = torch.rand(2, 8, device=device)
    return {
        "bare": {},
        "window": {"window": (1100, 0), "sinks": 5 * sinks},
        "scores": {"softcap": 9.0, "alibi_slopes": slopes / 100},
    }


def assert_same_everywhere(device, sequence, latent=False, **options):
    """Compares the rows of one causal sequence with those of training's forward."""
    query, key, value = sequence
    length, options = query.shape[1], options | SHARED
    leaf = query[None].clone().requires_grad_()
    out, lse = cute_attn.sdpa(
        leaf, key[None], value[None], None, 0, True, enable_gqa=True, **options
    )

    def assert_rows(found_out, found_lse, begin, end):
        assert found_out.equal(out[0, :, begin:end]) and found_lse.equal(lse[0, :, begin:end])

    def part(begin, end):
        return [query[:, begin:end], key[:, :end], value[:, :end]]

    third = length // 3
    spans = [(length - 1, length), (third, 2 * third + 1), (0, 1), (2 * third, 2 * third + 5)]
    for begin, end in spans:
        found = cute_attn.sdpa(
            *(x.expand(3, *x.shape) for x in part(begin, end)), is_causal=True, enable_gqa=True,
            causal_align="bottom_right", **options,
        )  # fmt: skip
        assert_rows(found[0][2], found[1][2], begin, end)
        found = cute_attn.kvcache_sdpa(
            query[None, :, begin:end], key[None], value[None], ints([end], device), **options
        )
        assert_rows(found[0][0], found[1][0], begin, end)

    many = 1 if device == "cpu" else 40
    for batch, page_size in [(spans, 16), (spans[:1], 7), (spans[:1] * many + [(0, length)], 64)]:
        given = Step([part(*x) for x in batch], page_size, latent).arguments(appends=True)
        results = [cute_attn.paged_sdpa(**given, **options)]
        keys, values = (torch.cat([x[:, :end] for _, end in batch], 1) for x in (key, value))
        values = keys[..., : values.shape[2]] if latent else values
        key_offsets = ints([0, *(end for _, end in batch)], device).cumsum(0)
        results.append(
            cute_attn.varlen_sdpa(
                given["query"], keys.transpose(0, 1), values.transpose(0, 1), given["cu_seqlens_q"],
                key_offsets, given["max_seqlen_q"], length, is_causal=True, **options,
            )
        )  # fmt: skip
        sizes = [end - begin for begin, end in batch]
        for tokens, lses in results:
            for span, own, own_lse in zip(
                batch, tokens.split(sizes), lses.split(sizes, 1), strict=True
            ):
                assert_rows(own.transpose(0, 1), own_lse, *span)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("options", ["bare", "window", "scores"])
def test_the_same_bits(request, device, kind, options):
    require_kernel(request, kind)
    length = 50 if device == "cpu" else 3333
    (sequence,) = Step.of(device, [(length, length)], **kind).sequences
    assert_same_everywhere(device, sequence, "latent" in kind, **option_sets(device)[options])


@pytest.mark.parametrize("shape", [peaked, sink_like])
@pytest.mark.parametrize("score", [9, 400])
def test_the_same_bits_where_references_move(gpu, shape, score):
    query, key, value = shape(operands(gpu, 1, 8, 2500, 128, kv_heads=2), score)
    query = query * torch.rand_like(query[..., :1]) * 2
    assert_same_everywhere(gpu, [query[0], key[0], value[0]])


@pytest.mark.parametrize("tokens", [1, 400])
def test_more_segments_than_a_warp_has_lanes(gpu, tokens):
    """Their weights rise and fall, so the merge moves its reference at uneven places."""
    query, key, value = (x[0] for x in operands(gpu, 1, 4, 70 * 1024, 64, kv_heads=1))
    query[..., 0] = 8
    key[..., 0] = (
        torch.randn(70, device=gpu) * 3 - torch.arange(70, device=gpu)
    ).repeat_interleave(1024)
    whole = cute_attn.sdpa(
        query[None], key[None], value[None], is_causal=True, enable_gqa=True, **SHARED
    )
    step = Step([[query[:, -tokens:], key, value]])
    step.check()
    out, lse = step.check(batch_invariant=True)
    assert out.transpose(0, 1).equal(whole[0][0, :, -tokens:])
    assert lse.equal(whole[1][0, :, -tokens:])


def test_the_same_bits_in_an_fp8_cache(gpu):
    (whole,) = Step.of(gpu, [(2500, 2500)], dim=128).sequences
    last = [whole[0][:, -1:], *whole[1:]]
    prefill, decode = (
        cute_attn.paged_sdpa(**Step([x], stored=FP8).arguments(appends=True), batch_invariant=True)
        for x in (whole, last)
    )
    assert prefill[-1:].equal(decode)


def test_the_same_bits_under_padding_on_the_right(gpu):
    query, key, value = operands(gpu, 3, 4, 2200, 64)
    visible = torch.arange(2200, device=gpu) < ints([2200, 1300, 5], gpu)[:, None, None, None]
    padded = cute_attn.sdpa(query, key, value, visible, batch_invariant=True)
    alone = cute_attn.sdpa(*(x[1:2, :, :1300] for x in (query, key, value)), batch_invariant=True)
    assert padded[1:2, :, :1300].equal(alone)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_accuracy(request, gpu, kind):
    require_kernel(request, kind)
    step = Step.of(gpu, [(300, 2500), (1, 5000), (3, 3), (2, 0)], **kind)
    step.check(batch_invariant=True, sinks=torch.randn(8, device=gpu) + 5)
    step.check(batch_invariant=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients(request, device, dtype):
    require_kernel(request, {"dtype": dtype})
    inputs = operands(device, 2, 4, 70 if device == "cpu" else 2100, 64, dtype=dtype)
    found = assert_accurate(inputs, is_causal=True, batch_invariant=True)
    assert found[0].equal(cute_attn.sdpa(*inputs, is_causal=True, batch_invariant=True))


def test_one_split_turns_it_on_in_the_flash_functions(device):
    length = 60 if device == "cpu" else 3000
    inputs = operands(device, 1, 8, length, 64, kv_heads=2, dtype=torch.float16)
    expected = cute_attn.sdpa(*inputs, is_causal=True, enable_gqa=True, batch_invariant=True)
    q, k, v, expected = (x.transpose(1, 2) for x in (*inputs, expected))
    options, offsets = {"causal": True, "num_splits": 1}, ints([0, length], device)
    assert flash_attn_func(q, k, v, **options).equal(expected)
    assert flash_attn_with_kvcache(q[:, -1:], k, v, **options).equal(expected[:, -1:])
    packed = flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, length, length, **options)
    assert packed.equal(expected[0])
