"""Output and gradients of the CUDA kernels, over head dims, dtypes and lengths."""

import pytest
import torch
from support import HALVES, assert_accurate, new_memory_is_nan, operands, ours

import cute_attn
from cute_attn import library

VARIANTS = library.build_info()["variants"]


def only(variant):
    """Restricts the variant's pass to it, and leaves the other pass free."""
    other = "backward" if "forward" in variant["name"] else "forward"
    card = torch.cuda.get_device_properties()
    if variant["shared_bytes"] > card.shared_memory_per_block_optin:
        pytest.skip("this card cannot run the variant")
    return library.restricted(f"^{variant['name']}$|{other}")


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant["name"])
def test_lengths_around_tile_edges(variant, dtype):
    rows, columns = variant["queries"], variant["keys"]
    lengths = [(q, k) for q in around(rows) for k in around(columns)]
    lengths += [
        (1, 1),
        (1, 3 * columns + 5),
        (3 * rows + 7, 2),
        (4 * rows, 5 * columns),
        (777, 777),
    ]
    with only(variant):
        for queries, keys in lengths:
            inputs = operands(
                "cuda", 2, 3, queries, variant["dim"], keys, variant["dim_v"], 3, dtype
            )
            assert_accurate(inputs)
            assert_accurate(inputs, is_causal=True)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant["name"])
def test_ragged_in_every_dim(variant):
    queries, keys = 2 * variant["queries"] + 3, 2 * variant["keys"] + 5
    inputs = operands("cuda", 1, 2, queries, variant["dim"] - 8, keys, variant["dim_v"] - 16, 1)
    with only(variant):
        assert_accurate(inputs, is_causal=True, enable_gqa=True)


def test_every_head_dim(gpu):
    for dim in range(1, 257):
        assert_accurate(
            operands(gpu, 1, 2, 70, dim, 90, dtype=HALVES[dim % 2]), is_causal=dim % 3 == 0
        )


@pytest.mark.parametrize("dim", [24, 64, 96, 128, 160, 256])
def test_each_kind_of_card_has_tiles(any_card, dim):
    assert_accurate(operands(any_card, 2, 4, 300, dim, kv_heads=2), is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("dims", [(192, 128), (128, 192), (8, 256), (256, 8), (64, 33), (40, 96)])
def test_value_head_dim_differs(gpu, dims):
    assert_accurate(operands(gpu, 2, 2, 200, dims[0], 150, dims[1]), is_causal=True)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
def test_more_tiles_than_the_card_runs_at_once(gpu, dim, is_causal):
    inputs = operands(gpu, 5, 16, 1100, dim, kv_heads=8)
    assert_accurate(inputs, is_causal=is_causal, enable_gqa=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_maximum_keeps_rising(gpu, dtype):
    query, key, value = operands(gpu, 1, 2, 200, 64, 2000, dtype=dtype)
    query[..., 0], key[..., 0] = 8, torch.linspace(-30, 30, 2000)
    assert_accurate([query, key, value])


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
def test_repeats_agree(gpu, dim):
    """A race shows as a result that moves. Only dQ's order of additions may vary."""
    inputs = operands(gpu, 3, 16, 1500, dim)
    grad_out = torch.randn_like(inputs[0])
    first = ours(inputs, grad_out, is_causal=True)
    for _ in range(20):
        out, grad_q, grad_k, grad_v = ours(inputs, grad_out, is_causal=True)
        assert out.equal(first[0]) and grad_k.equal(first[2]) and grad_v.equal(first[3])
        torch.testing.assert_close(grad_q, first[1], atol=1e-5, rtol=2**-7)


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("dim", [40, 128])
def test_views_and_groups_are_not_copied(gpu, dim):
    packed = torch.randn(2, 4096, 12, dim, device=gpu, dtype=torch.bfloat16)
    query, key, value = packed.transpose(1, 2).split([8, 2, 2], dim=1)
    used = peak_bytes(lambda: cute_attn.sdpa(query, key, value, enable_gqa=True))
    assert query.nbytes <= used < query.nbytes + key.nbytes


def test_backward_memory_is_linear(gpu):
    inputs = operands(gpu, 1, 1, 32768, 64)
    # The output, three gradients, dQ in fp32, and a few floats a row.
    assert peak_bytes(lambda: ours(inputs, inputs[0])) < 7 * inputs[0].nbytes


@pytest.mark.gpu
def test_poisoning_reaches_the_ops_allocations():
    with new_memory_is_nan():
        assert torch.empty_strided((4,), (1,), device="cuda").isnan().all()
