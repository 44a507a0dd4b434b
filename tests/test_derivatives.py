"""Forward-mode AD and double backward under torch's transforms and tools."""

from functools import partial

import pytest
import torch
from serving import FP8, ints
from support import calls_to_us, operands
from torch.autograd import forward_ad, grad
from torch.func import hessian, jacfwd, jacrev, jvp
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cute_attn
from cute_attn import UnsupportedError, accuracy
from cute_attn._call import OPEN, Call
from cute_attn._ops import attention as ops

assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


def floats(device, *sizes, **keywords):
    return tuple(operands(device, *sizes, dtype=torch.float32, **keywords))


def like(tensors):
    return tuple(map(torch.randn_like, tensors))


def dense(query, key, value, bias, sinks):
    torch.manual_seed(0)
    return cute_attn.sdpa(
        query, key, value, bias, 0.3, True, sinks=sinks, softcap=2.0, return_lse=True,
        alibi_slopes=torch.tensor([0.1, 0.3]), enable_gqa=True,
    )  # fmt: skip


def sparse(query, key, value, bias, sinks):
    mask = cute_attn.SparseMask.from_dense(torch.arange(30).view(5, 6) % 4 > 0)
    return cute_attn.sdpa(query, key, value, mask, bias=bias, sinks=sinks, enable_gqa=True)


def packed(query, key, value, bias, sinks):
    torch.manual_seed(0)
    tokens = (x[0].transpose(0, 1) for x in (query, key, value))
    offsets = ints([0, 2, 5], "cpu"), ints([0, 4, 6], "cpu")
    return cute_attn.varlen_sdpa(
        *tokens, *offsets, 3, 4, sinks=sinks, dropout_p=0.2, return_lse=True
    )


@pytest.mark.parametrize("attention", [dense, sparse, packed])
def test_gradcheck_to_the_second_order(attention):
    inputs = operands("cpu", 1, 2, 5, 4, 6, 3, 1, torch.float64)
    inputs = [
        x.requires_grad_() for x in (*inputs, torch.randn(5, 6).double(), torch.randn(2).double())
    ]
    assert torch.autograd.gradcheck(attention, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(attention, inputs, check_fwd_over_rev=True, fast_mode=True)

    def tangents(*both):
        return jvp(attention, both[:5], both[5:])[1]

    direction = [x.requires_grad_() for x in like(inputs)]
    assert torch.autograd.gradcheck(tangents, inputs + direction, fast_mode=True)


def assert_as_unfused(compute):
    assert_close(compute(cute_attn.sdpa), compute(accuracy.unfused))


@pytest.mark.parametrize("moving", ["Q", "K", "V", "QV", "b", "s", "QKVbs"])
def test_any_tangent_may_be_absent(device, moving):
    tensors = *floats(device, 2, 4, 40, 20, keys=50), torch.randn(4, 40, 50), torch.randn(4)
    given = {name: x.to(device) for name, x in zip("QKVbs", tensors, strict=True)}
    primals = tuple(given[name] for name in moving)
    direction = like(primals)

    def compute(attention):
        def function(*moved):
            *inputs, bias, sinks = (given | dict(zip(moving, moved, strict=True))).values()
            return attention(*inputs, bias=bias, sinks=sinks, return_lse=True)

        def loss(*moved):
            return sum(x.square().sum() for x in function(*moved))

        gradient = torch.func.grad(loss, tuple(range(len(moving))))
        by_reverse = torch.func.vjp(gradient, *primals)[1](direction)
        return jvp(function, primals, direction), jvp(gradient, primals, direction), by_reverse

    assert_as_unfused(compute)


def test_a_backward_through_the_tangent(device):
    inputs = floats(device, 2, 2, 40, 16)
    leaves = [x.requires_grad_() for x in inputs + like(inputs)]

    def compute(attention):
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, leaves[:3], leaves[3:])
            out, tangent = forward_ad.unpack_dual(attention(*duals, is_causal=True))
        return grad((out * tangent).sum(), leaves)

    def by_formula(query, key, value, is_causal):
        """torch's softmax has no backward through its tangent."""
        weights = (query @ key.mT / 4).exp().tril()
        return weights @ value / weights.sum(-1, keepdim=True)

    assert_close(compute(cute_attn.sdpa), compute(by_formula))


def test_forward_mode_over_a_plain_backward(device):
    inputs = [x.requires_grad_() for x in floats(device, 1, 2, 40, 16)]
    seed, direction = like([inputs[0]] * 2)

    def compute(attention):
        out = attention(*inputs)
        with forward_ad.dual_level():
            grads = grad(out, inputs, forward_ad.make_dual(seed, direction))
            return [forward_ad.unpack_dual(x).tangent for x in grads]

    assert_as_unfused(compute)


@pytest.mark.parametrize("kind", ["dense", "sparse", "packed"])
@pytest.mark.parametrize(
    "transform", [jacfwd, hessian, lambda f: jacrev(jacrev(f)), lambda f: jacrev(jacfwd(f))],
    ids=["jacfwd", "hessian", "reverse twice", "reverse over forward"],
)  # fmt: skip
def test_jacobians_and_hessians(device, kind, transform):
    x = torch.randn(1 if kind == "packed" else 2, 1, 6, 3, device=device)
    mask = torch.ones(6, 6, dtype=torch.bool, device=device).tril()
    blocks = cute_attn.SparseMask.from_dense(mask)
    offsets = ints([0, 6], device)

    def ours(*inputs):
        if kind != "packed":
            return cute_attn.sdpa(*inputs, blocks if kind == "sparse" else mask)
        tokens = (x[0].transpose(0, 1) for x in inputs)
        return cute_attn.varlen_sdpa(*tokens, offsets, offsets, 6, 6, is_causal=True)

    found, expected = (
        transform(lambda x, attention=attention: attention(x, x.sin(), x.cos()).square().sum())(x)
        for attention in (ours, partial(accuracy.unfused, attn_mask=mask))
    )
    assert_close(found, expected)


def test_jacfwd_of_a_bias_and_sinks(device):
    inputs = floats(device, 2, 2, 5, 8)
    bias, sinks = torch.randn(5, 5, device=device), torch.randn(2, device=device)
    assert_as_unfused(
        lambda attention: hessian(
            lambda b, s: attention(*inputs, bias=b, sinks=s).square().sum(), (0, 1)
        )(bias, sinks)
    )


def test_a_double_backward_runs_one_op(device):
    inputs = [x.requires_grad_() for x in floats(device, 1, 2, 40, 16)]
    grads = grad(cute_attn.sdpa(*inputs).sum(), inputs, create_graph=True)
    with calls_to_us() as calls:
        sum(x.square().sum() for x in grads).backward()
    assert calls == ["backward_tangent"]


def test_a_gradient_penalty_under_a_checkpoint(device):
    inputs = [x.requires_grad_() for x in floats(device, 1, 2, 40, 16)]

    def compute(attention):
        out = checkpoint(partial(attention, is_causal=True), *inputs, use_reentrant=False)
        grads = grad(out.square().sum(), inputs, create_graph=True)
        return grad(sum(x.square().sum() for x in grads), inputs)

    assert_as_unfused(compute)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("way", ["jvp", "dual tensors", "penalty"])
def test_compiled(device, backend, way):
    torch.compiler.reset()
    inputs = floats(device, 1, 2, 40, 16)
    direction = like(inputs)

    def by_jvp(attention):
        return jvp(attention, inputs, direction)

    def by_duals(attention):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, y) for x, y in zip(inputs, direction, strict=True)]
            return tuple(forward_ad.unpack_dual(attention(*duals)))

    def penalty(attention):
        first = torch.func.grad(lambda x: attention(x, *inputs[1:]).square().sum())
        return torch.func.grad(lambda x: first(x).square().sum())(inputs[0])

    compute = {"jvp": by_jvp, "dual tensors": by_duals, "penalty": penalty}[way]
    compiled = torch.compile(compute, backend=backend, fullgraph=True)
    assert_close(compiled(cute_attn.sdpa), compute(accuracy.unfused))


def test_opcheck(device):
    inputs = operands(device, 2, 4, 33, 20, 47, 16, 2)
    mask, sinks = torch.randn(1, 4, 1, 47, device=device), torch.randn(4, device=device)
    call = Call(*inputs, mask, None, sinks, None, 0.2, 5.0, 0.0, OPEN, 0, False, True, 0)
    out, lse = ops.FORWARD(*call)
    direction = like([*inputs, mask, lse[..., 0]])
    second = (*direction, out, lse[..., 0], out, lse, True, *call)
    torch.library.opcheck(torch.ops.cute_attn.backward_tangent.default, second)
    direction = [x.requires_grad_() for x in direction]
    torch.library.opcheck(torch.ops.cute_attn.tangent.default, (*direction, out, lse, *call))


def test_flops_are_counted():
    inputs = [x.requires_grad_() for x in floats("cpu", 2, 3, 40, 16)]
    with FlopCounterMode(display=False) as counter:
        accuracy.derivatives(cute_attn.sdpa, inputs, inputs[0], inputs)
    assert counter.get_total_flops() == (2 + 5 + 5 + 12) * 2 * 2 * 3 * 40 * 40 * 16


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_empty_calls(device, batch, queries, keys):
    inputs = floats(device, batch, 2, queries, 8, keys=keys)
    found = accuracy.derivatives(cute_attn.sdpa, inputs, inputs[0], like(inputs))
    assert found["ddK"].shape == inputs[1].shape and not any(x.any() for x in found.values())


def test_a_third_derivative_is_refused(device):
    query, key, value = floats(device, 1, 1, 8, 16)

    def loss(x):
        return cute_attn.sdpa(x, key, value).square().sum()

    (first,) = grad(loss(query.requires_grad_()), query, create_graph=True)
    (second,) = grad(first.square().sum(), query, create_graph=True)
    with pytest.raises(UnsupportedError, match="third derivative"):
        second.sum().backward()
    with pytest.raises(UnsupportedError, match="third derivative"):
        jacfwd(jacrev(jacrev(loss)))(query.detach()[..., :2, :])
    with pytest.raises(UnsupportedError, match="forward-mode AD over forward-mode AD"):
        jacfwd(jacfwd(loss))(query.detach())


def test_what_has_no_tangent_refuses_one(device):
    query, key, value = operands(device, 1, 1, 8, 16)
    slopes, lengths = torch.rand(1, device=device), ints([8], device)
    lses = [query[..., 0].float()] * 2
    for primal, function in [
        (query, lambda x: cute_attn.kvcache_sdpa(x, key, value, lengths)),
        (query, lambda x: cute_attn.sdpa(x, key, value, precision="8bit")),
        (query, lambda x: cute_attn.sdpa(x.to(FP8), key.to(FP8), value.to(FP8))),
        (query, lambda x: cute_attn.merge([x, key], lses)),
        (slopes, lambda x: cute_attn.sdpa(query, key, value, alibi_slopes=x)),
        (slopes[0], lambda x: cute_attn.sdpa(query, key, value, scale=x)),
    ]:
        with pytest.raises(UnsupportedError, match="forward-mode"):
            jvp(function, (primal,), (primal,))


def test_an_outer_tangent_of_the_slopes_is_refused(device):
    query, key, value = floats(device, 1, 1, 8, 16)

    def gradient(slopes):
        return jacrev(lambda x: cute_attn.sdpa(x, key, value, alibi_slopes=slopes).sum())(query)

    with pytest.raises(UnsupportedError, match="alibi_slopes"):
        jacfwd(gradient)(torch.rand(1, device=device))
