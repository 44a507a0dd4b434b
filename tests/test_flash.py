"""`cute_attn.flash_attn`, and the provider for torch's flash registry."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, assert_within_rule, calls_to_us, operands
from torch.nn import attention as torch_attention

import cute_attn
from cute_attn import accuracy
from cute_attn.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from cute_attn.integrations import flash_registry


def rows_first(*tensors):
    return [x.transpose(1, 2).contiguous() for x in tensors]


def assert_like_unfused(attention, inputs, backward=True, **options):
    """`attention` takes and returns (batch, heads, rows, dim), and knows the options already."""
    options = {"causal_align": "bottom_right", "enable_gqa": True} | options
    grad_out = torch.randn_like(inputs[0]) if backward else None
    found = accuracy.results(attention, inputs, grad_out)
    assert_within_rule(found, inputs, grad_out, **options)


def test_parameter_names():
    shared = "dropout_p softmax_scale causal window_size softcap alibi_slopes"
    shared += " deterministic return_attn_probs"
    for function, names in {
        flash_attn_func: f"q k v {shared} num_splits",
        flash_attn_varlen_func: f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
        f"{shared} block_table",
        flash_attn_with_kvcache: "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens "
        "cache_batch_idx cache_leftpad block_table softmax_scale causal window_size softcap "
        "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    }.items():
        parameters = inspect.signature(function).parameters.values()
        assert [x.name for x in parameters if x.kind != x.KEYWORD_ONLY] == names.split()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("window_size", "window"), [((-1, -1), None), ((20, -1), (20, None))])
def test_func(device, packed, window_size, window):
    slopes = torch.rand(8, device=device) / 20
    theirs = (0.0, 0.2, True, window_size, 5.0, slopes)

    def attention(*inputs):
        if not packed:
            return flash_attn_func(*rows_first(*inputs), *theirs).transpose(1, 2)
        offsets = [torch.arange(3, device=device).int() * n for n in (70, 90)]
        tokens = [x.flatten(0, 1) for x in rows_first(*inputs)]
        out = flash_attn_varlen_func(*tokens, *offsets, 70, torch.tensor(90), *theirs)
        return out.view(2, 70, 8, 64).transpose(1, 2)

    inputs = operands(device, 2, 8, 70, 64, 90, kv_heads=2)
    ours = {"scale": 0.2, "is_causal": True, "softcap": 5.0, "alibi_slopes": slopes}
    assert_like_unfused(attention, inputs, window=window, **ours)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_kvcache_with_rotary(device, interleaved, causal):
    query, key, value = operands(device, 2, 8, 3, 64, 50, kv_heads=2, dtype=torch.float16)
    angles = torch.rand(64, 16, device=device) * 6

    def turned(x, positions):
        """As complex numbers; the last 32 columns stay."""
        x, order = (
            x.clone(),
            torch.arange(32) if interleaved else torch.arange(32).view(2, 16).T.flatten(),
        )
        pairs = torch.view_as_complex(x[..., order].float().unflatten(-1, (16, 2)).contiguous())
        x[..., order] = torch.view_as_real(pairs * (1j * angles[positions]).exp()).flatten(-2).to(x)
        return x

    k_cache, v_cache = (key.new_full((4, 64, 2, 64), torch.nan) for _ in range(2))
    entries = torch.tensor([3, 1], dtype=torch.int32, device=device)
    k_cache[entries, :47], v_cache[entries, :47] = rows_first(key[:, :, :47], value[:, :, :47])
    q, k, v = rows_first(query, key[:, :, 47:], value[:, :, 47:])
    out, lse = flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v, angles.cos(), angles.sin(), 47, entries),
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
    )
    key[:, :, 47:] = turned(key[:, :, 47:], [47, 48, 49])
    query = turned(query, [47, 48, 49] if causal else [47] * 3)
    assert_same(k_cache[entries, :50].transpose(1, 2), key)
    assert_like_unfused(
        lambda *_: out.transpose(1, 2), [query, key, value], False, is_causal=causal
    )
    assert lse.shape == (2, 8, 3)


def test_kvcache_defaults_and_pages(device):
    inputs = operands(device, 2, 8, 3, 64, 32, kv_heads=2)
    q, k, v = rows_first(*inputs)
    assert_like_unfused(lambda *_: flash_attn_with_kvcache(q, k, v).transpose(1, 2), inputs, False)
    table = torch.tensor([[3, 2], [1, 0]], dtype=torch.int32, device=device)
    pages = [x.view(4, 16, 2, 64).flip(0) for x in (k, v)]
    out = flash_attn_with_kvcache(q, *pages, block_table=table)
    assert_like_unfused(lambda *_: out.transpose(1, 2), inputs, False)


def test_refusals_name_the_argument():
    x, offsets = torch.zeros(1, 4, 2, 8), torch.tensor([0, 4])
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        flash_attn_func(x, x, x, 0.1, return_attn_probs=True)
    with pytest.raises(NotImplementedError, match="block_table"):
        flash_attn_varlen_func(x[0], x, x, offsets, offsets, 4, 4, 0.1, block_table=offsets[None])
    with pytest.raises(ValueError, match="cache_leftpad"):
        flash_attn_with_kvcache(x, x, x, cache_leftpad=offsets)
    with pytest.raises(ValueError, match="rotary_cos"):
        flash_attn_with_kvcache(x, x, x, rotary_cos=x)


@pytest.fixture
def provider():
    flash_registry.register()
    torch_attention.activate_flash_attention_impl("cute_attn")
    yield
    torch_attention.restore_flash_attention_impl()


def test_the_providers_kernels_on_the_cpu(provider):
    """aten has no such ops there, so this calls them as autograd would."""
    assert torch_attention.current_flash_attention_impl() == "cute_attn"
    inputs = operands("cpu", 2, 4, 20, 16, 30, dtype=torch.float32)
    torch.manual_seed(1)
    options = {"dropout_p": 0.3, "is_causal": True, "causal_align": "bottom_right"}
    expected = accuracy.results(cute_attn.sdpa, inputs, inputs[0], **options)
    torch.manual_seed(1)
    out, lse, *lengths, state, unused, _ = flash_registry.sdpa_forward(*inputs, 0.3, True)
    grads = flash_registry.sdpa_backward(
        inputs[0], *inputs, out, lse, *lengths, 0.3, True, state, unused
    )
    assert_same([out, *grads], list(expected.values()))


@pytest.mark.gpu
@pytest.mark.parametrize("through", ["sdpa", "compiled", "varlen_attn"])
def test_provider(provider, through):
    def dense(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True)

    def packed(*inputs):
        from torch.nn.attention.varlen import varlen_attn

        offsets = torch.tensor([0, 200, 400], dtype=torch.int32, device="cuda")
        tokens = [x.flatten(0, 1) for x in rows_first(*inputs)]
        out = varlen_attn(*tokens, offsets, offsets, 200, 200, window_size=(-1, 0))
        return out.view(2, 200, 8, 64).transpose(1, 2)

    compiled = torch.compile(dense, fullgraph=True, backend="aot_eager")
    attention = {"sdpa": dense, "compiled": compiled, "varlen_attn": packed}[through]
    inputs = operands("cuda", 2, 8, 200, 64)
    with torch_attention.sdpa_kernel(torch_attention.SDPBackend.FLASH_ATTENTION):
        with calls_to_us() as calls:
            assert_like_unfused(attention, inputs, is_causal=True)
        assert len(calls) == 2
        torch_attention.restore_flash_attention_impl()
        with calls_to_us() as calls:
            attention(*inputs)
        assert not calls


@pytest.mark.gpu
def test_provider_on_a_nested_query_whose_head_is_broadcast(provider):
    def nested(heads):
        pieces = [torch.randn(n, heads, 64, device="cuda").half() for n in (30, 7, 90)]
        return torch.nested.nested_tensor(pieces).transpose(1, 2)

    inputs = [nested(heads) for heads in (1, 4, 4)]
    only_flash = torch_attention.sdpa_kernel(torch_attention.SDPBackend.FLASH_ATTENTION)
    with only_flash, calls_to_us() as calls:
        found = F.scaled_dot_product_attention(*inputs)
    assert calls
    for out, *own in zip(found.unbind(), *(x.unbind() for x in inputs), strict=True):
        assert_within_rule({"out": out}, own, None)
