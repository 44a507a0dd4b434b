"""`varlen_sdpa`, and jagged nested tensors."""

from itertools import accumulate, pairwise

import pytest
import torch
from support import (
    HALVES,
    VARIANTS,
    assert_near_exact,
    assert_same,
    new_memory_is_nan,
    only,
    operands,
    peak_bytes,
    references,
)

import cute_attn
from cute_attn import accuracy
from cute_attn._call import OPEN, Call
from cute_attn._ops import attention as ops

KINDS = [(torch.bfloat16, dim) for dim in (20, 64, 96, 128, 192, 256, 320)]
KINDS += [(torch.float16, 128), (torch.float32, 8), (torch.float32, 64)]
UNEVEN = [300, 1, 0, 129, 64, 517, 17], [300, 70, 5, 0, 191, 400, 17]
PLAIN = [
    pytest.param(x, id=x["name"])
    for x in VARIANTS
    if x["packed"] and "only_invariant" not in x["features"]
]
FUSING_PRE_POST = [x for x in PLAIN if "fuses_pre_post" in x.values[0]["features"]]


def offsets_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def tokens(device, queries, keys, dim=64, heads=4, kv_heads=2, dtype=torch.bfloat16):
    inputs = operands(device, 1, heads, queries, dim, keys, kv_heads=kv_heads, dtype=dtype)
    return [x[0].transpose(0, 1).contiguous() for x in inputs]


def packed(cu_q, cu_k, longest=None):
    longest = longest or [max(x.diff().tolist(), default=0) for x in (cu_q, cu_k)]
    return lambda *qkv, **options: cute_attn.varlen_sdpa(*qkv, cu_q, cu_k, *longest, **options)


def one_by_one(cu_q, cu_k):
    def attention(query, key, value, return_lse=False, alibi_slopes=None, **options):
        options = {"causal_align": "bottom_right", "enable_gqa": True} | options
        parts = []
        spans = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
        for index, (q, k) in enumerate(spans):
            rows = query[slice(*q)], key[slice(*k)], value[slice(*k)]
            slopes = None if alibi_slopes is None else alibi_slopes[index]
            rows = (x.transpose(0, 1) for x in rows)
            parts.append(accuracy.unfused(*rows, return_lse=True, alibi_slopes=slopes, **options))
        out, lse = (torch.cat(x, dim=1) for x in zip(*parts, strict=True))
        return (out.transpose(0, 1), lse) if return_lse else out.transpose(0, 1)

    return attention


def run(attention, inputs, grad_out, deterministic=False, **options):
    with new_memory_is_nan():
        return accuracy.results(attention, inputs, grad_out, deterministic=deterministic, **options)


def assert_packed(device, lengths, with_lse=False, deterministic=False, sizes=None, **options):
    cu = [offsets_of(x, device) for x in lengths]
    inputs = tokens(device, *map(sum, lengths), **sizes or {})
    grad_out = torch.randn_like(inputs[0])
    options["grad_lse"] = 1 + torch.randn_like(grad_out[..., 0].T) if with_lse else None
    found = run(packed(*cu), inputs, grad_out, deterministic, **options)
    assert_near_exact(found, *references(inputs, grad_out, one_by_one(*cu), **options))


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_uneven_lengths(device, dtype, dim, is_causal):
    assert_packed(device, UNEVEN, sizes={"dim": dim, "dtype": dtype}, is_causal=is_causal)


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
def test_every_option(device, dtype, dim):
    assert_packed(
        device,
        UNEVEN,
        sizes={"dim": dim, "dtype": dtype, "heads": 16},
        window=(150, 20),
        causal_align="top_left",
        softcap=4.0,
        alibi_slopes=torch.rand(7, 16, device=device) / 30,
        sinks=torch.randn(16, device=device, requires_grad=True),
        with_lse=True,
        deterministic=True,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("variant", PLAIN)
def test_plain_variants(variant, dtype):
    with only(variant):
        sizes = {"dim": variant["dim"], "dtype": dtype, "heads": 32, "kv_heads": 16}
        assert_packed("cuda", UNEVEN, sizes=sizes, is_causal=True)


# host/plan.cpp checks that the sizes of the next two tests fuse the pre- and postprocess.
@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "keys", [[1500, 1900, 1100, 0, 2500], [0, 2500, 2500, 2000, 0]], ids=["inner", "outer"]
)
@pytest.mark.parametrize("variant", FUSING_PRE_POST)
def test_pre_post_with_empty_sequences(variant, keys, is_causal):
    lengths = [150, 0, 333, 70, 200], keys
    sizes = {"dim": variant["dim"] - 8, "heads": 80, "kv_heads": 40}
    sinks = torch.rand(80, device="cuda", requires_grad=True)
    with only(variant):
        assert_packed("cuda", lengths, True, sizes=sizes, is_causal=is_causal, sinks=sinks)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("keys", [[2000, 300], [0, 0]], ids=str)
@pytest.mark.parametrize("variant", FUSING_PRE_POST)
def test_pre_post_among_stray_tokens(variant, keys):
    cu_q, cu_k = offsets_of([70, 19], "cuda"), offsets_of(keys, "cuda")
    owned = [slice(100, 189), *[slice(100, 100 + sum(keys))] * 2]
    inputs = tokens("cuda", 200, 2600, variant["dim"], 20, 20)
    with only(variant):
        found = run(packed(cu_q + 100, cu_k + 100, (70, 2000)), inputs, inputs[0])
    # On the CPU, since racecheck aborts in torch's float64 matmul at these sizes.
    own = [x[rows].cpu() for x, rows in zip(inputs, owned, strict=True)]
    of_owned = {}
    for (name, result), rows in zip(found.items(), [owned[0], *owned], strict=True):
        assert not result[: rows.start].any() and not result[rows.stop :].any()
        of_owned[name] = result[rows].cpu()
    assert_near_exact(of_owned, *references(own, own[0], one_by_one(cu_q, cu_k)))


def test_many_short_sequences(any_card):
    lengths = torch.randint(40, (700,)).tolist()
    assert_packed(any_card, [lengths, lengths], is_causal=True)


def test_empty_sequences(device):
    lengths = [0, 1208, 840, 0], [2538, 1742, 840, 3072]
    sizes = {"dim": 256, "heads": 2, "kv_heads": 1}
    assert_packed(device, lengths, sizes=sizes, is_causal=True)
    inputs = tokens(device, 2048, 8192, **sizes)
    found = run(packed(*(offsets_of(x, device) for x in lengths)), inputs, inputs[0])
    for grad in (found["dK"], found["dV"]):
        assert not grad[:2538].any() and not grad[5120:].any()


@pytest.mark.parametrize("lengths", [([], []), ([0, 0], [3, 0]), ([3, 2], [0, 0])], ids=str)
def test_nothing_to_compute(device, lengths):
    inputs = tokens(device, *map(sum, lengths))
    found = run(packed(*(offsets_of(x, device) for x in lengths)), inputs, inputs[0])
    assert [x.shape for x in found.values()] == [x.shape for x in (inputs[0], *inputs)]
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize(("dtype", "dim"), KINDS, ids=str)
def test_nan_in_a_neighbour(device, dtype, dim):
    cu = offsets_of([70, 130, 45], device)
    *inputs, grad_out = tensors = [torch.randn(245, 2, dim).to(device, dtype) for _ in range(4)]
    expected = run(packed(cu, cu), inputs, grad_out)
    for tensor in tensors:
        tensor[:70], tensor[200:] = torch.nan, torch.nan
    for name, found in run(packed(cu, cu), inputs, grad_out).items():
        assert_same(found[70:200], expected[name][70:200])


@pytest.mark.parametrize("dim", [64, 320])
def test_dropout_is_that_of_the_forward(device, dim):
    """The output is linear in V, so dO . O = dV . V if both passes drop the same weights."""
    cu = offsets_of([200, 90, 200], device)
    query, key, value = tokens(device, 490, 490, dim, dtype=torch.float16)
    for tensor in (query, key, value):
        tensor[290:] = tensor[:200]
    torch.manual_seed(1)
    grad_out = packed(cu, cu)(query, key, value, dropout_p=0.5)
    torch.manual_seed(1)
    found = run(packed(cu, cu), [query, key, value], grad_out, dropout_p=0.5)
    through_v = (found["dV"].double() * value).sum()
    assert through_v.item() == pytest.approx(grad_out.double().square().sum().item(), rel=1e-3)
    assert not found["out"][:200].equal(found["out"][290:])


@pytest.mark.parametrize("dim", [64, 256])
def test_deterministic(gpu, dim):
    cu = offsets_of([2000, 30, 1100, 700], gpu)
    inputs = tokens(gpu, 3830, 3830, dim, 8)
    first, *others = (
        run(packed(cu, cu), inputs, inputs[0], True, is_causal=True) for _ in range(6)
    )
    assert all(other[name].equal(first[name]) for other in others for name in first)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.float16, 64), (torch.float16, 264), KINDS[-1]], ids=str
)
@pytest.mark.parametrize(
    ("offsets", "longest", "spans"),
    [
        ([10, 80, 150], 200, [(10, 80), (80, 150)]),
        ([-5, 150, 90, 2**31 - 1], 200, [(0, 150), (150, 200)]),
        ([0, 150, 200], 70, [(0, 70), (150, 200)]),
        ([300, 0, 100], 200, []),
    ],
    ids=["strays", "descending", "too-long", "outside"],
)
def test_bad_offsets(device, dtype, dim, offsets, longest, spans):
    inputs = tokens(device, 200, 200, dim, 2, 1, dtype)
    cu = torch.tensor(offsets, dtype=torch.int32, device=device)
    attention = packed(cu, cu, (longest, longest))
    found = run(attention, inputs, inputs[0], dim == 64)
    owned = torch.zeros(200, dtype=torch.bool)
    for span in spans:
        rows = slice(*span)
        owned[rows] = True
        own = [x[rows].cpu().double() for x in inputs]
        whole = torch.tensor([0, len(own[0])])
        for name, truth in accuracy.results(one_by_one(whole, whole), own, own[0]).items():
            assert (found[name][rows].cpu() - truth).abs().max() < 2**-8 * truth.abs().max()
    assert not any(x[~owned].any() for x in found.values())
    assert (attention(*inputs, return_lse=True)[1].cpu() == -torch.inf).equal(~owned.expand(2, -1))


def test_a_graph_serves_other_lengths(gpu):
    """Capture also fails if anything waits for the GPU."""
    inputs = tokens(gpu, 900, 900)
    cu = offsets_of([300, 300, 300], gpu)
    attention = packed(cu, cu, (600, 600))
    attention(*inputs, is_causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(*inputs, is_causal=True)
    cu.copy_(offsets_of([600, 0, 250], gpu))
    graph.replay()
    assert out.equal(attention(*inputs, is_causal=True))


def test_compile(device):
    def layer(query, key, value, cu, longest):
        return cute_attn.varlen_sdpa(query, key, value, cu, cu, longest, longest, is_causal=True)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for call, lengths in enumerate([[30, 50, 11, 3], [70, 9, 2, 40, 5]]):
        inputs = tokens(device, sum(lengths), sum(lengths))
        options = {"cu": offsets_of(lengths, device).long(), "longest": max(lengths)}
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            found = accuracy.results(compiled, inputs, inputs[0], **options)
        assert_same(found, accuracy.results(layer, inputs, inputs[0], **options))


def test_opcheck(device):
    inputs = [x.transpose(0, 1)[None].requires_grad_() for x in tokens(device, 50, 50)]
    cu = offsets_of([20, 30], device)
    call = Call(*inputs, *[None] * 4, 0.2, 0.0, 0.0, OPEN, 0, True, True, 0)
    torch.library.opcheck(ops.PACKED_FORWARD, (cu, cu, 30, 30, *call))


@pytest.mark.parametrize("longest_is_known", [False, True])
def test_jagged(device, longest_is_known):
    lengths = [70, 130, 45], [20, 200, 45]
    cu_q, cu_k = (offsets_of(x, device).long() for x in lengths)
    inputs = tokens(device, *map(sum, lengths))

    def through_nested(*tensors, **options):
        longest = 200 if longest_is_known else None
        nested = [
            torch.nested.nested_tensor_from_jagged(x, cu, max_seqlen=longest).transpose(1, 2)
            for x, cu in zip(tensors, (cu_q, cu_k, cu_k), strict=True)
        ]
        out, lse = cute_attn.sdpa(*nested, enable_gqa=True, **options)
        assert out.shape == nested[0].shape and lse.shape == nested[0].shape[:3]
        return out.transpose(1, 2).values(), lse.values()

    options = {"is_causal": True, "grad_lse": torch.randn(4, 245, device=device)}
    expected = run(packed(cu_q, cu_k), inputs, inputs[0], causal_align="top_left", **options)
    assert_same(run(through_nested, inputs, inputs[0], **options), expected)


def test_jagged_without_heads():
    rows = [torch.randn(length, 16) for length in (5, 9)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged)
    found = cute_attn.sdpa(nested, nested, nested).unbind()
    torch.testing.assert_close(list(found), [accuracy.unfused(x, x, x) for x in rows])
    with pytest.raises(NotImplementedError, match="key does not go with nested"):
        cute_attn.sdpa(nested, rows[0], nested)
    with pytest.raises(NotImplementedError, match="take no attn_mask"):
        cute_attn.sdpa(nested, nested, nested, rows[0])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({0: torch.zeros(1, 9, 4, 8)}, r"are \(tokens, heads, dim\)"),
        ({1: torch.zeros(9, 3, 8), 2: torch.zeros(9, 3, 8)}, "divide"),
        ({2: torch.zeros(8, 2, 8)}, r"value \(8, 2, 8\)"),
        ({3: torch.tensor([0.0, 9.0])}, r"cu_seqlens_q is torch\.float32"),
        ({3: [0, 9]}, "cu_seqlens_q must be a tensor"),
        ({3: torch.zeros(0, dtype=torch.int32)}, "cu_seqlens_q is empty"),
        ({4: torch.tensor([0, 4, 9])}, r"cu_seqlens_k has shape \(3,\); it takes \(2,\)"),
        ({4: torch.tensor([0, 9], device="meta")}, "cu_seqlens_k is on meta"),
        ({5: -1}, "max_seqlen_q is -1"),
        ({6: 9.0}, "max_seqlen_k must be an int"),
    ],
)
def test_mistakes(wrong, message):
    cu = torch.tensor([0, 9])
    arguments = [*tokens("cpu", 9, 9, 8, dtype=torch.float32), cu, cu, 9, 9]
    with pytest.raises((TypeError, ValueError), match=message):
        cute_attn.varlen_sdpa(*(dict(enumerate(arguments)) | wrong).values())


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("deterministic", [False, True])
def test_one_kv_head_whose_group_is_split(gpu, dim, deterministic):
    lengths = [[900, 0, 130, 256], [900, 40, 0, 256]]
    sizes = {"dim": dim, "heads": 16, "kv_heads": 1}
    assert_packed(gpu, lengths, deterministic=deterministic, sizes=sizes, is_causal=True)


@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.bfloat16, 40), (torch.bfloat16, 256), (torch.float32, 64)], ids=str
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_many_short_sequences_and_a_long_one(gpu, dtype, dim, deterministic):
    lengths = [[*torch.randint(9, (260,)).tolist(), 333, 5]] * 2
    sizes = {"dim": dim, "dtype": dtype}
    assert_packed(gpu, lengths, deterministic=deterministic, sizes=sizes, is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_the_workspace_of_tiny_sequences(dim):
    offsets = offsets_of(torch.randint(1, 9, (100_000,)).tolist(), "cuda")
    inputs = tokens("cuda", int(offsets[-1]), int(offsets[-1]), dim, 2, 2)
    out = packed(offsets, offsets, [8, 8])(*(x.requires_grad_() for x in inputs))
    used = peak_bytes(lambda: torch.autograd.grad(out, inputs, out))
    assert used - 3 * out.nbytes <= 4 * out.nbytes
