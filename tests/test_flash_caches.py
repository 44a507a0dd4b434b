"""The arguments by which engines pass a cache to the flash functions and to torch's provider."""

import inspect

import pytest
import torch
from serving import FP8, Step, ints
from support import assert_same, calls_to_us, operands
from torch.nn import attention as torch_attention
from torch.nn.attention import varlen

from cute_attn.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from cute_attn.integrations import flash_registry

LENGTHS = [(70, 200), (1, 1500), (0, 9), (4, 4)]


def tensors_of(given):
    return given["query"], given["key_cache"], given["value_cache"]


def packed_keys(step, unused):
    """Each sequence's keys and values are followed by `unused` rows of NaN."""
    parts = [
        [
            torch.nn.functional.pad(x[side], (0, 0, 0, unused), value=torch.nan)
            for x in step.sequences
        ]
        for side in (1, 2)
    ]
    sizes = ints([0, *(x.shape[1] for x in parts[0])], parts[0][0].device)
    return *(torch.cat(x, 1).transpose(0, 1) for x in parts), sizes.cumsum(0).int()


@pytest.mark.parametrize("stored", [None, FP8], ids=str)
def test_as_vllm_calls_it(device, stored):
    of_keys, of_values = torch.rand(2, 1, 2, device=device).add(0.5).expand(-1, 4, -1)
    step = Step.of(device, LENGTHS, stored=stored, descales=(of_keys, of_values))
    for sequence in step.sequences:
        sequence[0] = sequence[0].to(FP8).to(torch.bfloat16)
    given, sinks = step.arguments(), torch.randn(8, device=device)
    query, k, v = tensors_of(given)
    out = torch.empty_like(query)
    found = flash_attn_varlen_func(
        q=(query * 2).to(stored or query.dtype), k=k, v=v, out=out,
        cu_seqlens_q=given["cu_seqlens_q"], max_seqlen_q=70, seqused_k=given["cache_seqlens"],
        max_seqlen_k=1500, softmax_scale=0.1, causal=True, window_size=[600, 0], softcap=0,
        block_table=given["block_table"], q_descale=torch.full_like(of_keys, 0.5),
        k_descale=of_keys, v_descale=of_values, s_aux=sinks, num_splits=0, scheduler_metadata=None,
        fa_version=3, return_softmax_lse=True,
    )  # fmt: skip
    assert found[0] is out
    step.assert_gives(found, scale=0.1, window=(600, 0), sinks=sinks)


def test_block_table_with_offsets_of_keys(device):
    step = Step.of(device, LENGTHS, page_size=256)
    given = step.arguments()
    found = flash_attn_varlen_func(
        *tensors_of(given), given["cu_seqlens_q"], packed_keys(step, 0)[2], 70, 1500,
        return_attn_probs=True, block_table=given["block_table"],
    )  # fmt: skip
    step.assert_gives(found[:2], is_causal=False)


@pytest.mark.parametrize("unused", [0, 13])
def test_seqused_k_and_out_without_pages(device, unused):
    step = Step.of(device, LENGTHS)
    given, (k, v, offsets) = step.arguments(), packed_keys(step, unused)
    out = torch.empty_like(given["query"])
    _, lse = flash_attn_varlen_func(
        given["query"], k, v, given["cu_seqlens_q"], offsets, 70, 1513, causal=True, out=out,
        seqused_k=given["cache_seqlens"] if unused else None, return_softmax_lse=True,
    )  # fmt: skip
    step.assert_gives((out, lse))


@pytest.mark.parametrize("entries", [None, [2, 0, 1]])
@pytest.mark.parametrize("queries", [1, 90])
def test_cache_leftpad(device, entries, queries):
    step = Step.of(device, [(queries, keys) for keys in (700, 90, 333)])
    padding, held = [0, 515, 37], [700 - queries, 605 - queries, 370 - queries]
    caches = torch.full((2, 3, 704, 2, 64), torch.nan, dtype=torch.bfloat16, device=device)
    for index, (_, *pair) in enumerate(step.sequences):
        rows = slice(padding[index], held[index])
        caches[:, entries[index] if entries else index, rows] = torch.stack(pair).transpose(1, 2)[
            :, :-queries
        ]
    given = step.arguments(appends=True)
    q, k, v = (given[x].unflatten(0, (3, queries)) for x in ("query", "key", "value"))
    out, lse = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=ints(held, device), cache_leftpad=ints(padding, device),
        cache_batch_idx=entries and ints(entries, device), causal=True, return_softmax_lse=True,
    )  # fmt: skip
    step.assert_gives((out.flatten(0, 1), lse.transpose(0, 1).flatten(1)))


@pytest.mark.parametrize("stored", [torch.bfloat16, FP8], ids=str)
def test_rotary_takes_one_launch(gpu, stored):
    q, k, v = (x.transpose(1, 2).contiguous() for x in operands(gpu, 1, 8, 2, 128, kv_heads=2))
    angles = torch.rand(40, 64, device=gpu) * 6
    caches = torch.randn(2, 1, 64, 2, 128, device=gpu).to(stored)
    given = [q, *caches, k, v, angles.cos().to(q), angles.sin().to(q), ints([39], gpu)]
    on_cpu = [x.cpu() for x in given]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        out = flash_attn_with_kvcache(*given, causal=True)
    kernels = [x.name for x in profile.events() if x.device_type.name == "CUDA"]
    assert len(kernels) == 2 and all(name.startswith("cute_attn_") for name in kernels), kernels
    expected = flash_attn_with_kvcache(*on_cpu, causal=True)
    torch.testing.assert_close(out.cpu(), expected, atol=2**-7, rtol=2**-7)
    assert_same(given[1].cpu().float(), on_cpu[1].float())


@pytest.mark.parametrize("paged", [False, True])
def test_the_providers_kernel(device, paged):
    step = Step.of(device, LENGTHS)
    given, (k, v, offsets) = step.arguments(), packed_keys(step, 5)
    tensors = tensors_of(given) if paged else (given["query"], k, v)
    out = torch.empty_like(given["query"])
    lse = flash_registry.forward_into(
        out, *tensors, given["cu_seqlens_q"], None if paged else offsets, 70, 1505, 0.0, True,
        False, seqused_k=given["cache_seqlens"], num_splits=1,
        block_table=given["block_table"] if paged else None,
    )  # fmt: skip
    assert out.equal(step.check(batch_invariant=True)[0])
    step.assert_gives((out, lse))


@pytest.mark.gpu
def test_provider_through_torch():
    step = Step.of("cuda", LENGTHS, kv_heads=8)
    given, (k, v, offsets) = step.arguments(), packed_keys(step, 5)
    lengths = given["cu_seqlens_q"], offsets, 70, 1505
    flash_registry.register()
    torch_attention.activate_flash_attention_impl("cute_attn")
    try:
        with calls_to_us() as calls:
            found = torch.ops.aten._flash_attention_forward(
                given["query"], k, v, *lengths, 0.0, True, False, seqused_k=given["cache_seqlens"]
            )
        assert calls == ["paged"]
        step.assert_gives(found[:2])
        if "block_table" in inspect.signature(varlen.varlen_attn).parameters:
            found = varlen.varlen_attn(
                *tensors_of(given), *lengths, window_size=(-1, 0), block_table=given["block_table"],
                seqused_k=given["cache_seqlens"], return_aux=varlen.AuxRequest(lse=True),
            )  # fmt: skip
            step.assert_gives(found)
    finally:
        torch_attention.restore_flash_attention_impl()
