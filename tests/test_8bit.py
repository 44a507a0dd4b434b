"""`precision="8bit"` and FP8 inputs, with whichever kernels the plan takes."""

import pytest
import torch
import torch.nn.functional as F
from serving import FP8, Step, bits, ints
from support import operands, patchy_mask
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import cute_attn
from cute_attn import SparseMask, UnsupportedError, accuracy, sdpa
from cute_attn._call import Call, Descales

NAMES = ("q_descale", "k_descale", "v_descale")


def assert_near(out, inputs, **options):
    exact = accuracy.unfused(*(x.double() for x in inputs), enable_gqa=True, **options)
    assert accuracy.relative_error(out, exact) <= accuracy.LIMIT_OF_8_BITS


class Permissions(TorchDispatchMode):
    """Whether each of our forwards was allowed 8 bits."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "cute_attn":
            names = [x.name for x in op._schema.arguments]
            self.seen.append(dict(zip(names, arguments, strict=False)).get("allows_8bit", False))
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize("kind", ["none", "window", "bool", "sparse", "causal bias"])
def test_served_options(device, kind):
    inputs = operands(device, 2, 4, 300, 72, 600, kv_heads=2)
    mask = patchy_mask((300, 600), device) | (torch.rand(600, device=device) < 0.1)
    ours, theirs = {
        "none": ({}, {}),
        "window": ({"window": (99, 0)},) * 2,
        "bool": ({"attn_mask": mask},) * 2,
        "sparse": ({"attn_mask": SparseMask.from_dense(mask)}, {"attn_mask": mask}),
        "causal bias": (
            {"attn_mask": causal_lower_right(300, 600)},
            {"is_causal": True, "causal_align": "bottom_right"},
        ),
    }[kind]
    assert_near(sdpa(*inputs, enable_gqa=True, precision="8bit", **ours), inputs, **theirs)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"attn_mask": torch.zeros(9, 9)}, "float attn_mask"),
        ({"bias": torch.zeros(9, 9)}, "bias"),
        ({"dropout_p": 0.1}, "dropout_p"),
        ({"softcap": 30}, "softcap"),
        ({"alibi_slopes": torch.ones(2)}, "alibi_slopes"),
        ({"sinks": torch.ones(2)}, "sinks"),
        ({"batch_invariant": True}, "batch_invariant"),
    ],
)
def test_an_unserved_option_raises_by_name(options, name):
    inputs = operands("cpu", 1, 2, 9, 16)
    with pytest.raises(UnsupportedError, match=name):
        sdpa(*inputs, precision="8bit", **options)
    if not options.keys() & {"attn_mask", "bias"}:
        packed = [x[0].transpose(0, 1) for x in inputs] + [ints([0, 9], "cpu")] * 2
        with pytest.raises(UnsupportedError, match=name):
            cute_attn.varlen_sdpa(*packed, 9, 9, precision="8bit", **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_it_is_for_inference(name, dtype):
    inputs = dict(zip(("query", "key", "value"), operands("cpu", 1, 2, 9, 16), strict=True))
    inputs = {key: x.to(dtype).requires_grad_(key == name) for key, x in inputs.items()}
    with pytest.raises(UnsupportedError, match=f"{name} requires"):
        sdpa(**inputs, precision="8bit")
    with torch.no_grad():
        assert_near(sdpa(**inputs, precision="8bit"), inputs.values())


def test_other_dtypes_and_names_raise():
    inputs = operands("cpu", 1, 2, 9, 16, dtype=torch.float32)
    with pytest.raises(UnsupportedError, match=r"query is torch\.float32"):
        sdpa(*inputs, precision="8bit")
    with torch.autocast("cpu"):
        assert_near(sdpa(*inputs, precision="8bit"), inputs)
    with pytest.raises(ValueError, match="precision is 'fp8'"):
        sdpa(*inputs, precision="fp8")
    with pytest.raises(ValueError, match="precision is 8"):
        cute_attn.install(precision=8)


def test_the_permission_reaches_every_op_and_only_on_request():
    inputs = operands("cpu", 1, 2, 16, 16)
    tokens, offsets = [x[0].transpose(0, 1) for x in inputs], ints([0, 5, 16], "cpu")
    jagged = [torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2) for x in tokens]
    sparse = SparseMask.from_blocks(torch.ones(1, 1, 1, 1, dtype=torch.bool), (16, 16))
    for precision in (None, "8bit"):
        with Permissions() as permissions:
            sdpa(*inputs, precision=precision)
            sdpa(*inputs, sparse, precision=precision)
            sdpa(*jagged, precision=precision)
            cute_attn.varlen_sdpa(*tokens, offsets, offsets, 11, 11, precision=precision)
        assert permissions.seen == [precision is not None] * 4


def test_the_newest_patch_has_its_precision():
    inputs = operands("cpu", 1, 2, 9, 16)
    original = F.multi_head_attention_forward
    handle = cute_attn.install(precision="8bit")
    try:
        with Permissions() as permissions:
            F.scaled_dot_product_attention(*inputs)
            with cute_attn.patch():
                F.scaled_dot_product_attention(*inputs)
            F.scaled_dot_product_attention(*inputs)
    finally:
        handle.remove()
    assert permissions.seen == [True, False, True] and F.multi_head_attention_forward is original


def test_a_patched_call_that_it_does_not_go_with_keeps_full_precision():
    inputs = operands("cpu", 1, 2, 9, 16)
    with (
        pytest.warns(UserWarning, match="full precision.*float attn_mask") as caught,
        cute_attn.patch(precision="8bit"),
        Permissions() as permissions,
    ):
        for _ in range(2):
            F.scaled_dot_product_attention(*inputs, torch.zeros(9, 9))
    assert permissions.seen == [False, False] and len(caught) == 1


@pytest.mark.parametrize("kind", ["function", "module"])
def test_a_compiled_graph_is_not_reused_at_another_precision(kind):
    from torch._dynamo.backends.common import aot_autograd

    seen = []

    def compiler(graph, examples):
        nodes = graph.graph.find_nodes(
            op="call_function", target=torch.ops.cute_attn.forward.default
        )
        seen.extend(Call(*node.args).allows_8bit for node in nodes)
        return graph

    layer = torch.nn.MultiheadAttention(16, 2, dtype=torch.bfloat16)
    attend = {
        "function": lambda x: F.scaled_dot_product_attention(x, x, x),
        "module": lambda x: layer(x, x, x, need_weights=False)[0],
    }[kind]
    torch.compiler.reset()
    compiled = torch.compile(attend, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)
    for precision in ("8bit", None, "8bit"):
        with cute_attn.patch(precision=precision), torch.no_grad():
            compiled(torch.randn(9, 2, 16, dtype=torch.bfloat16))
    assert seen[:2] == [True, False]


@pytest.mark.gpu
def test_explain_says_which_runs():
    long, short = (operands("cuda", 1, 12, length, 128) for length in (32760, 77))
    plan = cute_attn.explain(*long, precision="8bit")
    assert plan.forward.precision == "8bit"
    assert "in 8 bits" in str(plan) and plan.backward is None
    assert cute_attn.explain(*long).forward.precision is None
    assert cute_attn.explain(*short, precision="8bit").forward.precision is None
    assert sdpa(*short, precision="8bit").equal(sdpa(*short))


def fp8_operands(device, shape, batch=(2,)):
    """The tensors, their descales of this shape, and what they stand for."""
    sizes = [(4, 130, 72), (2, 300, 72), (2, 300, 40)]
    inputs = [(torch.randn(*batch, *size, device=device) * 50).to(FP8) for size in sizes]
    descales = (torch.rand(3, *shape, device=device) + 0.5) / 50
    gains = [x.expand(*batch, 2) for x in descales]
    gains[0] = gains[0].repeat_interleave(2, dim=-1)
    meant = [x.double() * gain[..., None, None] for x, gain in zip(inputs, gains, strict=True)]
    return inputs, dict(zip(NAMES, descales, strict=True)), meant


def kernel_of(request):
    """FP8 inputs go to the sm90 family unless the call names the other."""
    return "sm80" if "sm80" in request.node.callspec.id else "auto"


@pytest.mark.parametrize(
    ("shape", "batch"),
    [((), (2,)), ((2, 2), (2,)), ((2, 1), (2,)), ((2,), ()), ((3, 1, 2), (3, 2))],
    ids=str,
)
def test_fp8_inputs(request, device, shape, batch):
    inputs, descales, meant = fp8_operands(device, shape, batch)
    out = sdpa(*inputs, is_causal=True, enable_gqa=True, kernel=kernel_of(request), **descales)
    assert out.dtype == torch.bfloat16
    assert_near(out, meant, is_causal=True)


def test_fp8_inputs_take_numbers_and_every_option(request, device):
    inputs, descales, meant = fp8_operands(device, ())
    numbers = {name: x.item() for name, x in descales.items()}
    options = {"attn_mask": torch.randn(130, 300, device=device), "softcap": 2.0}
    assert_near(sdpa(*inputs, enable_gqa=True, **numbers, **options), meant, **options)
    bare = [x.to(FP8) for x in meant]
    assert_near(sdpa(*bare, enable_gqa=True, kernel=kernel_of(request)), bare)


def test_fp8_inputs_under_compile_and_vmap(request, device):
    inputs, descales, meant = fp8_operands(device, (2, 2))
    kernel = kernel_of(request)

    def attend(*tensors):
        given = dict(zip(NAMES, tensors[3:], strict=True))
        return sdpa(*tensors[:3], enable_gqa=True, kernel=kernel, **given)

    for transformed in (
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
        torch.vmap(attend),
    ):
        assert_near(transformed(*inputs, *descales.values()), meant)


@pytest.mark.parametrize(
    "leading", [[(), (), ()], [(6,), (2,), (3,)], [(2, 1, 4), (3, 1), (1,)]], ids=str
)
def test_fp8_inputs_broadcast(leading):
    inputs = [torch.randn(*shape, 40, 16).to(FP8) for shape in leading]
    out = sdpa(*inputs, enable_gqa=bool(leading[0]), q_descale=0.5, k_descale=4, v_descale=2)
    query, key, value = (x.bfloat16() for x in inputs)
    assert out.equal(sdpa(query / 2, key * 4, value * 2, enable_gqa=bool(leading[0])))


def test_the_op_on_fp8_tensors():
    inputs, descales, meant = fp8_operands("cpu", (2, 2))
    call = Call(
        *inputs, None, None, None, None, 0.1, 0.0, 0.0, -1, 0, False, None, 0, allows_8bit=True
    )
    with FlopCounterMode(display=False) as counter:
        out, _ = torch.ops.cute_attn.fp8_forward(*Descales(*descales.values()), *call)
    assert out.dtype == torch.bfloat16 and counter.get_total_flops() == 2 * 8 * 130 * 300 * 112
    assert_near(out, meant, is_causal=True, scale=0.1)


def test_mistakes_with_descales():
    inputs, descales, _ = fp8_operands("cpu", (2, 2))
    with pytest.raises(TypeError, match=r"float8_e4m3fn, but query is torch\.bfloat16"):
        sdpa(*(x.bfloat16() for x in inputs), enable_gqa=True, v_descale=2.0)
    with pytest.raises(TypeError, match="the same floating type"):
        sdpa(inputs[0].bfloat16(), *inputs[1:], enable_gqa=True)
    with pytest.raises(ValueError, match=r"q_descale has shape \(2, 4\).*\(2, 2\)"):
        sdpa(*inputs, enable_gqa=True, q_descale=torch.ones(2, 4))
    with pytest.raises(UnsupportedError, match="k_descale requires"):
        sdpa(*inputs, enable_gqa=True, k_descale=descales["k_descale"].requires_grad_())


@pytest.mark.parametrize("stored", [FP8, None], ids=["fp8", "bf16"])
@pytest.mark.parametrize("function", ["paged_sdpa", "kvcache_sdpa"])
def test_fp8_queries_over_a_cache(device, function, stored):
    """New keys are divided by their own descale alone."""
    descales = torch.rand(3, 2, 2, device=device) + 0.5
    step = Step.of(device, [(40, 300), (40, 41)], 4, stored=stored, descales=tuple(descales[1:]))
    given = step.arguments(appends=True) | {"q_descale": descales[0]}
    given["query"] = given["query"].to(FP8)
    for sequence, descale in zip(step.sequences, descales[0], strict=True):
        sequence[0] = sequence[0].to(FP8).double() * descale.repeat_interleave(2)[:, None, None]
    if function == "paged_sdpa":
        out = cute_attn.paged_sdpa(**given)
    else:
        views = {x: given[x].unflatten(0, (2, 40)) for x in ("query", "key", "value")}
        views |= {x: given[x] for x in ("key_cache", "value_cache")}
        rest = {x: given[x] for x in ("cache_seqlens", "block_table", *NAMES)}
        out = cute_attn.kvcache_sdpa(
            **{name: x.transpose(1, 2) for name, x in views.items()}, **rest
        )
        out = out.transpose(1, 2).flatten(0, 1)
    assert out.dtype == torch.bfloat16
    assert bits(given["key_cache"]).equal(bits(step.caches(given["block_table"], False)[0]))
    assert accuracy.relative_error(out, step.unfused(torch.float64)["out"]) <= 0.03
