"""Each 8-bit variant of the build, forced."""

from itertools import pairwise

import pytest
import torch
from eight_bits import (
    as_taken,
    assert_accurate,
    assert_near,
    exact,
    forced,
    having,
    inputs_for,
    is_int8,
    limit,
)
from serving import FP8, Step, bits, ints
from support import (
    HALVES,
    VARIANTS_OF_8_BITS,
    new_memory_is_nan,
    only,
    patchy_mask,
    peaked,
    random_blocks,
    sink_like,
)

import cute_attn
from cute_attn import SparseMask, accuracy

pytestmark = pytest.mark.gpu

takes_masks = having(lambda x: "any_bool_mask" in x["features"])
takes_packed = having(lambda x: x["packed"])
on_wgmma = having(lambda x: x["family"] == "sm90")
over_a_cache = pytest.mark.parametrize(
    "variant", [pytest.param(x, id=x["name"]) for x in VARIANTS_OF_8_BITS if x["decodes"]]
)
LONG = 1 << 17


@having()
@pytest.mark.parametrize("offset", [0, 30])
def test_normal_inputs_and_offset_channels(variant, offset):
    inputs = inputs_for(variant, 256, 4096, batch=1, heads=2)
    inputs[1][..., 3:11] += offset
    assert_accurate(variant, inputs)


@having()
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_lengths_around_tile_edges(variant, dtype):
    rows, columns = variant["queries"], variant["keys"]
    for queries, keys in [
        (rows - 1, columns + 1),
        (rows + 1, columns),
        (9, 3 * columns - 1),
        (70, 1),
    ]:
        assert_accurate(variant, inputs_for(variant, queries, keys, dtype=dtype))


@having()
@pytest.mark.parametrize("narrower", [8, 24, 56, 59])
def test_narrower_heads(variant, narrower):
    assert_accurate(variant, inputs_for(variant, 130, 300, narrower=narrower), is_causal=True)


@having()
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "causal_align": "bottom_right"},
        {"window": (100, 37)},
        {"window": (0, 0), "causal_align": "bottom_right", "scale": 0.05},
    ],
    ids=["causal", "window", "diagonal"],
)
@pytest.mark.parametrize("lengths", [(450, 1300), (700, 190)], ids=str)
def test_bands(variant, options, lengths):
    assert_accurate(variant, inputs_for(variant, *lengths, batch=1), **options)


@having()
def test_views_give_the_same_bits(variant):
    inputs = inputs_for(variant, 200, 200)
    views = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    shared = [inputs[0], *(x[:1].expand_as(x) for x in inputs[1:])]
    assert forced(variant, views)[0].equal(forced(variant, inputs)[0])
    assert forced(variant, shared)[0].equal(forced(variant, [x.contiguous() for x in shared])[0])


@having()
def test_more_tiles_than_the_card_runs_at_once(variant):
    assert_accurate(variant, inputs_for(variant, 2, 140, batch=10, heads=30))


@having()
@pytest.mark.parametrize("shape", [peaked, sink_like])
def test_one_key_dominates(variant, shape):
    inputs = shape(inputs_for(variant, 300, 2500, batch=1, heads=2), 12)
    expected = exact(as_taken(variant, inputs))
    assert_near(forced(variant, inputs), expected, accuracy.LIMIT_OF_8_BITS, lse_allowed=0.15)


@having()
def test_a_maximum_that_rises_between_promotions(variant):
    query, key, value = inputs_for(variant, 100, 5000, batch=1, heads=1)
    query[..., 0], key[..., 0] = 4, torch.linspace(2, 0, 5000) * variant["dim"] ** 0.5
    inputs = [query, key, value + torch.linspace(-1, 1, 5000).to(value)[:, None]]
    assert_near(
        forced(variant, inputs), exact(as_taken(variant, inputs)), accuracy.LIMIT_OF_8_BITS, 0.1
    )


@takes_masks
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape", [(2, 4, 450, 1400), (450, 1400), (2, 1, 1, 1400), (450, 1)], ids=str
)
def test_bool_masks(variant, shape):
    mask = (
        patchy_mask((2, 4, 450, 1400), "cuda")[-1, -1]
        if shape[-1] == 1
        else patchy_mask(shape, "cuda")
    )
    assert_accurate(variant, inputs_for(variant, 450, 1400), attn_mask=mask[..., : shape[-1]])


@takes_masks
@pytest.mark.parametrize("size", [(128, 128), (64, 64), (48, 80)], ids=str)
def test_sparse_masks(variant, size):
    inputs = inputs_for(variant, 300, 2300, batch=1)
    sparse, dense = random_blocks("cuda", (1, 4), 300, 2300, size)
    assert_accurate(variant, inputs, sparse, attn_mask=dense)
    dense = patchy_mask((300, 2300), "cuda")
    dense[:128] = False
    assert_accurate(
        variant, inputs, SparseMask.from_dense(dense), attn_mask=dense, window=(50, None)
    )


@takes_packed
@pytest.mark.sanitize
@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences_keep_to_themselves(variant, is_causal):
    starts_q, starts_k = [7, 7, 300, 301, 500, 530, 800], [200, 250, 1400, 1528, 1528, 1600, 1985]
    inputs = inputs_for(variant, 810, 2000, batch=1, narrower=24)
    for tensor in inputs[1:]:
        tensor[:, :, :200] = tensor[:, :, 1528:1600] = tensor[:, :, 1985:] = torch.nan
    inputs[1][:, :, 250:1400, :8] += 30
    with only(variant), new_memory_is_nan():
        out, lse = cute_attn.varlen_sdpa(
            *(x[0].transpose(0, 1) for x in inputs), ints(starts_q, "cuda"), ints(starts_k, "cuda"),
            293, 1150, is_causal=is_causal, return_lse=True, precision="8bit",
        )  # fmt: skip
    out = out.transpose(0, 1)
    assert not out[:, :7].any() and not out[:, 800:].any() and out[:, 500:530].isnan().all()
    for rows, keys in zip(pairwise(starts_q), pairwise(starts_k), strict=True):
        if rows[1] - rows[0] > 30:
            own = [
                x[0, :, slice(*span)] for x, span in zip(inputs, (rows, keys, keys), strict=True)
            ]
            expected = exact(own, is_causal=is_causal, causal_align="bottom_right")
            assert_near((out[:, slice(*rows)], lse[:, slice(*rows)]), expected, limit(variant))


@having()
@pytest.mark.parametrize("poisoned", range(3), ids=list("QKV"))
def test_nan_shows_and_stays_in_its_head(variant, poisoned):
    inputs = inputs_for(variant, 70, 700)
    clean = forced(variant, inputs)[0]
    inputs[poisoned][1, 0, 33, 5] = torch.nan
    out = forced(variant, inputs)[0]
    assert out[1, 0, 33, 5].isnan()
    assert out[0].equal(clean[0]) and out[1, 2:].equal(clean[1, 2:])


@having()
@pytest.mark.parametrize("kind", ["zeros", "zero queries", "constant keys", "constant values"])
def test_inputs_with_no_spread(variant, kind):
    query, key, value = inputs_for(variant, 70, 300)
    inputs = {
        "zeros": [query * 0, key * 0, value * 0],
        "zero queries": [query * 0, key, value],
        "constant keys": [query, key * 0 + 7, value],
        "constant values": [query, key, value * 0 + 7],
    }[kind]
    assert_accurate(variant, inputs, is_causal=True)


@having(is_int8)
@pytest.mark.parametrize("huge", [1e4, 1e15])
@pytest.mark.parametrize("side", range(3), ids=list("QKV"))
def test_one_huge_channel(variant, side, huge):
    inputs = inputs_for(variant, 70, 300)
    inputs[side][..., 5] *= huge
    out, lse = forced(variant, inputs, is_causal=True)
    assert out.isfinite().all() and lse.isfinite().all()
    if side == 2:  # The other channels have scales of their own.
        others = exact(inputs, is_causal=True)[0][..., 6:]
        assert accuracy.relative_error(out[..., 6:], others) <= limit(variant)


@having(is_int8)
@pytest.mark.parametrize("outlier", [300, 1e4])
def test_a_value_that_no_sample_would_find(variant, outlier):
    query, key, value = inputs_for(variant, 64, 5000, batch=1, heads=1)
    value[..., 6] = 0
    value[0, 0, 1001, 5:7] = outlier
    query[0, 0, 0] = key[0, 0, 1001] * 3
    out = forced(variant, [query, key, value])[0]
    torch.testing.assert_close(out[0, 0, 0, 5:7], value[0, 0, 1001, 5:7], rtol=0.07, atol=0)


@on_wgmma
@pytest.mark.parametrize("rest", [1, 50, 100])
def test_a_last_wave_of_any_size(variant, rest):
    """Its work tiles go to as many blocks each as that leaves room for."""
    heads = torch.cuda.get_device_properties().multi_processor_count + rest
    inputs = inputs_for(variant, variant["queries"] - 3, 2100, batch=heads, heads=1)
    found, expected = forced(variant, inputs), exact(as_taken(variant, inputs))
    assert_near(found, expected, limit(variant))


@on_wgmma
def test_no_drift_over_many_keys(variant):
    """An accumulator falls short by 2% at most between promotions, however long the walk."""
    query, key, value = inputs_for(variant, 64, LONG, batch=1, heads=1)
    one_mean = [query, key, value + 3]
    allowed = 0.004 if is_int8(variant) else 0.02
    assert_near(forced(variant, one_mean), exact(as_taken(variant, one_mean)), allowed)
    # Here the mean of all values is 0, and is of no help with those that are seen.
    two_means = [query, key, value + 3 - 6 * (torch.arange(LONG) >= LONG // 2).to(value)[:, None]]
    window = (None, LONG // 2 - 64)
    expected = exact(as_taken(variant, two_means), window=window)
    assert_near(forced(variant, two_means, window=window), expected, 0.02)


@having()
def test_a_single_matching_key_is_found(variant):
    _, key, value = inputs_for(variant, 64, LONG, batch=1, heads=1)
    places = torch.linspace(0, LONG - 1, 64).long()
    query = key[:, :, places] * (30 / variant["dim"] ** 0.5)
    out = forced(variant, [query, key, value + 3])[0]
    assert torch.cdist(out[0, 0].float() - 3, value[0, 0].float()).argmin(1).cpu().equal(places)


@pytest.fixture(scope="module")
def gpt2_layers():
    """Each layer's Q, K and V, on 1024 tokens of Python's manual."""
    transformers = pytest.importorskip("transformers")
    from pydoc_data.topics import topics

    name = "openai-community/gpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot download {name}")
    found = []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda module, given, out: found.append(out))
    text = topics["execmodel"] + topics["objects"]
    with torch.no_grad():
        model(**tokenizer(text, truncation=True, max_length=1024, return_tensors="pt"))
    return [
        x.to("cuda", torch.bfloat16).unflatten(2, (3, 12, 64)).permute(2, 0, 3, 1, 4) for x in found
    ]


@having(lambda x: is_int8(x) and x["dim"] <= 128)
def test_pretrained_gpt2(variant, gpt2_layers):
    errors = [
        accuracy.relative_error(
            *(
                x[0]
                for x in (forced(variant, inputs, is_causal=True), exact(inputs, is_causal=True))
            )
        )
        for inputs in gpt2_layers
    ]
    assert len(errors) == 12 and all(error <= 0.032 for error in errors), errors


@having(lambda x: not is_int8(x))
@pytest.mark.parametrize("of_keys", [0.7, -0.7, 0.0])
def test_descales(variant, of_keys):
    inputs = as_taken(variant, inputs_for(variant, 200, 300))
    descales = (torch.rand(3, 2, 2, device="cuda") + 0.5) * torch.tensor(
        [1, of_keys, 5], device="cuda"
    )[:, None, None]
    found = forced(
        variant,
        inputs,
        is_causal=True,
        **dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)),
    )
    gains = [descales[0].repeat_interleave(2, dim=1), *descales[1:]]
    meant = [x.double() * gain[..., None, None] for x, gain in zip(inputs, gains, strict=True)]
    assert found[0].dtype == torch.bfloat16
    assert_near(found, exact(meant, is_causal=True), limit(variant))


@having(lambda x: not is_int8(x))
@pytest.mark.parametrize("spread", [1, 3])
def test_fp8_inputs_are_as_accurate_as_one_rounding_of_the_weights(variant, spread):
    """FlashAttention-3 rounds each weight against the running maximum, which is what this does."""
    query, key, value = inputs_for(variant, 512, 4096, batch=1, heads=1)
    query, key, value = inputs = [
        x.double() for x in as_taken(variant, [query * spread, key, value])
    ]
    scores = (query @ key.mT * variant["dim"] ** -0.5).unflatten(-1, (-1, 128)).flip(-2)
    peaks = scores.amax(-1, keepdim=True).cummax(-2).values
    rounded = ((scores - peaks).exp() * 256).to(FP8).double() / 256 * peaks.exp()
    theirs = rounded.flip(-2).flatten(-2) @ value / scores.exp().sum((-2, -1))[..., None]
    ours, truth = forced(variant, inputs)[0], exact(inputs)[0]
    # The two round the same weights, and differ by chance and by the accumulator's 13 bits.
    allowed = 1.02 * accuracy.relative_error(theirs.bfloat16(), truth)
    assert accuracy.relative_error(ours, truth) <= allowed


@over_a_cache
@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", [16, 5, 256])
@pytest.mark.parametrize(
    ("dim", "options"),
    [(128, {}), (80, {"window": (1100, 0)}), (64, {"is_causal": False})],
    ids=str,
)
def test_fp8_queries_over_a_cache(variant, page_size, dim, options):
    lengths = [(200, 2500), (1, 3000), (0, 5), (77, 77), (3, 130)]
    descales = torch.rand(3, len(lengths), 2, device="cuda") + 0.5
    step = Step.of(
        "cuda", lengths, 4, 2, dim, page_size=page_size, stored=FP8, descales=tuple(descales[1:])
    )
    arguments = step.arguments(appends=True)
    arguments["query"] = arguments["query"].to(FP8)
    for sequence, descale in zip(step.sequences, descales[0], strict=True):
        sequence[0] = sequence[0].to(FP8).double() * descale.repeat_interleave(2)[:, None, None]
    with only(variant), new_memory_is_nan():
        out, lse = cute_attn.paged_sdpa(
            **arguments, q_descale=descales[0], return_lse=True, **options
        )
    assert bits(arguments["key_cache"]).equal(bits(step.caches(arguments["block_table"], False)[0]))
    expected = step.unfused(torch.float64, **options)
    assert_near((out, lse.T), (expected["out"], expected["lse"].T), limit(variant))


@over_a_cache
def test_no_drift_over_a_long_cache(variant):
    step = Step.of("cuda", [(32, LONG)], 2, 1, 128, page_size=64, stored=FP8)
    step.sequences[0][0] = step.sequences[0][0].to(FP8).bfloat16()
    step.sequences[0][2] += 3
    arguments = step.arguments()
    with only(variant):
        out = cute_attn.paged_sdpa(**arguments | {"query": arguments["query"].to(FP8)})
    assert accuracy.relative_error(out, step.unfused(torch.float64)["out"]) <= 0.02
