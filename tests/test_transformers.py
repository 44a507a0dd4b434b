"""Models of transformers on cute_attn, against their eager attention."""

import copy

import pytest
import torch
from serving import require_kernel
from support import Largest, calls_to_us

import cute_attn
from cute_attn import accuracy
from cute_attn._ops import supervision

transformers = pytest.importorskip("transformers")
cute_attn.integrations.transformers.register()

WIDTHS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
# Large weights make attention sharp, so that a wrong mask or cap shows.
TEXT = WIDTHS | {"vocab_size": 99, "initializer_range": 0.2, "pad_token_id": 0}
DECODER = TEXT | {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "eos_token_id": None,
    "bos_token_id": None,
}
DECODERS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 9},
    "gemma2": DECODER | {"sliding_window": 9, "attn_logit_softcapping": 1.5},
    "gpt_oss": DECODER | {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
}
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "vocab_size": 99}
T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0, "eos_token_id": None}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {name: (transformers.AutoModelForCausalLM, sizes) for name, sizes in DECODERS.items()} | {
    "t5": (transformers.AutoModelForSeq2SeqLM, T5),
    "bert": (transformers.AutoModelForMaskedLM, TEXT | NO_DROPOUT),
    "xlm-roberta": (transformers.AutoModelForMaskedLM, TEXT | NO_DROPOUT | {"pad_token_id": 1}),
    "bloom": (transformers.AutoModelForCausalLM, {"vocab_size": 99, "initializer_range": 0.2}),
    "vit": (
        transformers.AutoModelForImageClassification,
        WIDTHS | {"image_size": 40, "patch_size": 8},
    ),
}
ON_OUR_KERNELS = [name for name in MODELS if name not in ("xlm-roberta", "bloom")]


def pair(name, device):
    """The same weights on eager attention, and on ours."""
    kind, sizes = MODELS[name]
    models = []
    for attention in ("eager", "cute_attn"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **copy.deepcopy(sizes))
        extra = {"experts_implementation": "eager"} if name == "gpt_oss" else {}
        models.append(kind.from_config(config, attn_implementation=attention, **extra).to(device))
    return models


def batch(name, device, padding):
    if name == "vit":
        return {
            "pixel_values": torch.randn(3, 3, 40, 40, device=device),
            "labels": torch.tensor([0, 1, 1], device=device),
        }
    tokens = torch.randint(1, 99, (3, 40), device=device)
    mask = torch.arange(40, device=device) < torch.tensor([[40], [31], [18]], device=device)
    mask = {"left": mask.flip(1), "right": mask, None: torch.ones_like(mask)}[padding]
    # What padding predicts is not defined.
    labels = tokens if name == "t5" else tokens.where(mask & mask.roll(1, 1), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def loss_and_gradients(model, **inputs):
    loss = model.train()(**inputs).loss
    return [loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


def assert_agree(found, expected, share=1e-4):
    for result, truth in zip(found, expected, strict=True):
        assert (result - truth).abs().max() <= share * truth.abs().max() + 1e-7


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", ON_OUR_KERNELS)
def test_training(device, name, padding):
    eager, ours = pair(name, device)
    inputs = batch(name, device, padding)
    with calls_to_us() as calls:
        found = loss_and_gradients(ours, **inputs)
    passes = [call.removeprefix("sparse_") for call in calls]
    assert passes.count("forward") == passes.count("backward") == (6 if name == "t5" else 2)
    assert_agree(found, loss_and_gradients(eager, **inputs))


def test_a_position_bias_goes_beside_the_padding(device):
    eager, ours = pair("t5", device)
    inputs = batch("t5", device, "right")
    with calls_to_us() as calls:
        found = loss_and_gradients(ours, **inputs)
    # The decoder's own keys have no padding.
    assert calls.count("sparse_forward") == 4
    assert_agree(found, loss_and_gradients(eager, **inputs))


@pytest.mark.parametrize("name", ON_OUR_KERNELS)
def test_training_in_bf16(gpu, name):
    eager, ours = pair(name, gpu)
    inputs = batch(name, gpu, "left")
    exact = loss_and_gradients(eager, **inputs)
    with torch.autocast(gpu, torch.bfloat16):
        results = [loss_and_gradients(model, **inputs) for model in (ours, eager)]
    mine, theirs = (
        torch.cat([(a - b).flatten() for a, b in zip(x, exact, strict=True)]).norm()
        for x in results
    )
    assert mine <= 2 * theirs


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("name", [*DECODERS, "t5"])
def test_generate(device, name, padding, cache):
    inputs = batch(name, device, padding)
    del inputs["labels"]
    inputs |= {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    inputs |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    expected, found = (model.eval().generate(**inputs) for model in pair(name, device))
    assert found.sequences.equal(expected.sequences)
    assert_agree(found.logits, expected.logits)


@pytest.mark.parametrize("name", DECODERS)
def test_generate_batch(request, device, name):
    """The longer prompts take several chunks, beside the others' new tokens."""
    require_kernel(request, {"dtype": torch.float32})
    eager, ours = (model.eval() for model in pair(name, device))
    prompts = [torch.randint(1, 99, (length,)).tolist() for length in (5, 70, 1, 33, 18)]
    generation = transformers.GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1)
    # Eager experts wait for the GPU, so no graph can hold them.
    limits = transformers.ContinuousBatchingConfig(
        num_blocks=32, max_batch_tokens=32, use_cuda_graph=False if name == "gpt_oss" else None
    )
    before = supervision.calls
    found = ours.generate_batch(prompts, generation, limits, progress_bar=False)
    assert supervision.calls > before and ours.config._attn_implementation == "cute_attn"
    for prompt, result in zip(prompts, found.values(), strict=True):
        tokens = torch.tensor([prompt], device=device)
        expected = eager.generate(tokens, max_new_tokens=12, do_sample=False)[0, len(prompt) :]
        assert result.generated_tokens == expected.tolist()


@pytest.mark.gpu
def test_generate_batch_behind_a_busy_stream(monkeypatch):
    """The manager clears its inputs late, after it could have sent the first batch."""
    eager, ours = (model.eval() for model in pair("llama", "cuda"))
    inputs = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingAsyncIOs
    reset, cleared = inputs.reset, torch.cuda.Event()

    def late_reset(self):
        torch.cuda._sleep(1 << 29)
        reset(self)
        cleared.record()

    prepare, were_cleared = inputs.prepare_batch_tensors, []

    def watched(*arguments, **others):
        were_cleared.append(cleared.query())
        prepare(*arguments, **others)

    monkeypatch.setattr(inputs, "reset", late_reset)
    monkeypatch.setattr(inputs, "prepare_batch_tensors", watched)
    prompt = torch.randint(1, 99, (1, 20), device="cuda")
    generation = transformers.GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1)
    limits = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=32)
    (found,) = ours.generate_batch(prompt.tolist(), generation, limits, progress_bar=False).values()
    expected = eager.generate(prompt, max_new_tokens=12, do_sample=False)[0, 20:]
    assert were_cleared and all(were_cleared) and found.generated_tokens == expected.tolist()


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_packed_batch(device, name, with_offsets, use_cache):
    eager, ours = pair(name, device)
    lengths = [17, 3, 30]
    tokens = torch.randint(1, 99, (1, 50), device=device)
    expected = torch.cat([eager(piece).logits for piece in tokens.split(lengths, 1)], 1)
    inputs = {"position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None]}
    inputs["use_cache"] = use_cache  # With one, transformers leaves the packing out of its mask.
    if with_offsets:
        offsets = torch.tensor([0, 17, 20, 50], dtype=torch.int32, device=device)
        inputs |= {
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": 30,
            "max_length_k": 30,
        }
    assert_agree([ours(tokens, **inputs).logits], [expected])


def positions_of(lengths, device, first=0):
    return torch.cat([torch.arange(n, device=device) for n in lengths])[None] + first


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_training_takes_offsets(device, name, checkpointing):
    eager, ours = pair(name, device)
    positions = torch.cat([positions_of(x, device) for x in ([17, 3, 30], [49, 1])])
    tokens = torch.randint(1, 99, (2, 50), device=device)
    inputs = {"input_ids": tokens, "labels": tokens, "position_ids": positions, "use_cache": False}
    if checkpointing:
        ours.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    with calls_to_us() as calls:
        (loss := ours.train()(**inputs).loss).backward()
    assert set(calls) == {"varlen_forward", "varlen_backward"}
    assert_agree([loss, *(x.grad for x in ours.parameters())], loss_and_gradients(eager, **inputs))


@pytest.mark.parametrize("batch", ["packed", "packed with a cache", "padded"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_no_mask_of_all_pairs_is_built(device, name, batch):
    model, tokens = pair(name, device)[1], torch.randint(1, 99, (1, 1000), device=device)
    inputs = {"position_ids": positions_of([100] * 10, device), "use_cache": "cache" in batch}
    if batch == "padded":
        inputs = {"attention_mask": torch.arange(1000, device=device)[None] > 7}
    with torch.no_grad(), Largest() as largest:
        model(tokens, **inputs)
    assert 0 < largest.storage_bytes < 1000 * 1000


class Logits(torch.nn.Module):
    def __init__(self, model, **keywords):
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, tokens, positions):
        return self.model(tokens, position_ids=positions, **self.keywords).logits


@pytest.mark.parametrize("how", ["whole", "each layer", "exported"])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packing_holds_when_compiled(name, use_cache, how):
    eager, ours = pair(name, "cpu")
    torch.compiler.reset()
    tokens = torch.randint(1, 99, (1, 30))
    ours = Logits(ours, use_cache=use_cache)
    if how == "exported":
        ours = torch.export.export(ours, (tokens, positions_of([30], "cpu"))).module()
    else:
        for part in [ours] if how == "whole" else ours.model.model.layers:
            part.compile(fullgraph=True, backend="aot_eager")
    for lengths in ([17, 3, 10], [30], [5, 25]):
        expected = torch.cat([eager(piece).logits for piece in tokens.split(lengths, 1)], 1)
        assert_agree([ours(tokens, positions_of(lengths, "cpu"))], [expected])


@pytest.mark.parametrize("how", ["compiled", "exported"])
@pytest.mark.parametrize("name", ["gemma2", "bert", "t5", "bloom"])
def test_a_padded_batch_in_a_graph(name, how):
    eager, ours = (model.eval() for model in pair(name, "cpu"))
    inputs = {key: x.clone() for key, x in batch(name, "cpu", "right").items()}
    inputs |= {} if name == "bert" else {"use_cache": False}
    torch.compiler.reset()
    if how == "compiled":
        graph = torch.compile(ours, fullgraph=True, backend="aot_eager")
    else:
        graph = torch.export.export(ours, (), inputs).module()
    inputs["attention_mask"] = inputs["attention_mask"].flip(0)
    inputs["labels"] = inputs["labels"].flip(0)
    assert_agree([graph(**inputs).loss], [eager(**inputs).loss])


@pytest.mark.parametrize("how", ["checkpointed", "broken"])
@pytest.mark.parametrize("name", ["llama", "bert", "bloom"])
def test_the_mask_crosses_the_borders_of_graphs(name, how):
    eager, ours = pair(name, "cpu")
    inputs = batch(name, "cpu", "right") | {"use_cache": False}
    if how == "checkpointed":
        ours.gradient_checkpointing_enable({"use_reentrant": False})
        ours.disable_input_require_grads()
    for part in ours.modules():
        if how == "broken" and isinstance(part, transformers.GradientCheckpointingLayer):
            part.register_forward_pre_hook(torch.compiler.disable(lambda *arguments: None))
    torch.compiler.reset()
    # In later releases, Llama's own checkpointing breaks the graph.
    ours.compile(fullgraph=how == "checkpointed" and name == "bloom", backend="aot_eager")
    assert_agree(loss_and_gradients(ours, **inputs), loss_and_gradients(eager, **inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiled_generate(name):
    inputs = batch(name, "cuda", "left")
    del inputs["labels"]
    inputs |= {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static"}
    eager, ours = (model.eval() for model in pair(name, "cuda"))
    torch.compiler.reset()
    found = ours.generate(**inputs, compile_config=transformers.CompileConfig(fullgraph=True))
    assert found.equal(eager.generate(**inputs, disable_compile=True))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", ["4-d", "ones", "ones and restarts", "no mask and no packing"])
def test_the_callers_mask_wins(case, compiled):
    eager, ours = pair("llama", "cpu")
    positions = torch.cat([torch.arange(8), torch.arange(16)])
    mask = torch.ones(1, 24, dtype=torch.int64)
    if case == "4-d":  # The last eight see both documents.
        seen = torch.ones(24, 24, dtype=torch.bool).tril()
        seen[8:16, :8] = False
        mask = torch.where(seen, 0, torch.finfo().min)[None, None]
    elif case != "ones and restarts":
        positions, mask = torch.arange(24) // 4, mask if case == "ones" else None
    inputs = {"input_ids": torch.randint(1, 99, (1, 24)), "position_ids": positions[None]}
    if compiled:
        torch.compiler.reset()
        ours.compile(fullgraph=True, backend="aot_eager")
    found, expected = (x(**inputs, attention_mask=mask).logits for x in (ours, eager))
    assert_agree([found], [expected])


@pytest.mark.parametrize("compiled", [False, True])
def test_packed_positions_that_start_at_2(compiled):
    eager, ours = (model.eval() for model in pair("xlm-roberta", "cpu"))
    lengths, tokens = [17, 3, 10], torch.randint(2, 99, (1, 30))
    expected = torch.cat([eager(piece).logits for piece in tokens.split(lengths, 1)], 1)
    if compiled:
        torch.compiler.reset()
        ours.compile(fullgraph=True, backend="aot_eager")
    assert_agree([ours(tokens, position_ids=positions_of(lengths, "cpu", 2)).logits], [expected])


@pytest.mark.parametrize("queries", [1, 20])
def test_a_window_without_a_mask(queries):
    query, key, value = (torch.randn(1, 2, n, 8) for n in (queries, 20, 20))
    attention = cute_attn.integrations.transformers.attention
    found = attention(torch.nn.Module(), query, key, value, None, sliding_window=5)[0]
    expected = accuracy.unfused(query, key, value, window=(4, 0), causal_align="bottom_right")
    torch.testing.assert_close(found.transpose(1, 2), expected)


@pytest.mark.parametrize("name", ["indices", "block_indices", "output_attentions"])
def test_what_would_be_ignored_is_refused(name):
    model = pair("llama", "cpu")[1]
    argument = name == "output_attentions" or torch.zeros(1, 4, 2)
    with pytest.raises(NotImplementedError, match=name):
        model(torch.ones(1, 4, dtype=torch.int64), **{name: argument})


def test_an_unknown_keyword_is_refused_where_it_could_matter(monkeypatch):
    attention = cute_attn.integrations.transformers.attention
    inputs = *(torch.randn(1, 2, 5, 8) for _ in range(3)), None
    with pytest.raises(cute_attn.UnsupportedError, match="temperature"):
        attention(torch.nn.Module(), *inputs, temperature=2.0)

    def eager_attention_forward(module, query, key, value, attention_mask, gain=None, **kwargs):
        """It reads a keyword that we do not know."""

    eager, ours = pair("llama", "cpu")
    tokens, weights = torch.ones(1, 4, dtype=torch.int64), torch.ones(1, 4)
    assert_agree([ours(tokens, gain=weights).logits], [eager(tokens, gain=weights).logits])
    monkeypatch.setitem(globals(), "eager_attention_forward", eager_attention_forward)
    layer = ours.model.layers[0].self_attn
    layer.__class__ = type("Attention", (type(layer),), {"__module__": __name__})
    with pytest.raises(cute_attn.UnsupportedError, match="gain"):
        ours(tokens, gain=weights)


def test_a_sink_for_each_query(device):
    def attention(query, key, value, sinks):
        function = cute_attn.integrations.transformers.attention
        return function(None, query, key, value, None, is_causal=False, sinks=sinks)[0]

    def expected(query, key, value, sinks):
        weights = torch.cat([query @ key.mT / 4, sinks], -1).softmax(-1)
        return (weights[..., :-1] @ value).transpose(1, 2)

    inputs = [torch.randn(2, 3, 20, n, device=device, requires_grad=True) for n in (16, 16, 16, 1)]
    found, truth = (function(*inputs) for function in (attention, expected))
    assert_agree(*([x, *torch.autograd.grad(x.square().sum(), inputs)] for x in (found, truth)))


def lazy_and_eager_masks(**changes):
    from transformers import masking_utils

    given = {"batch_size": 2, "q_length": 6, "kv_length": 9, "q_offset": 3}
    given |= {"attention_mask": torch.arange(9) >= torch.tensor([[0], [2]])}
    given |= {"mask_function": masking_utils.sliding_window_causal_mask_function(4)} | changes
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["cute_attn"](
        **given
    ), masking_utils.eager_mask(**given)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x,
        lambda x: x.detach().contiguous().to(torch.float64).float().clamp(min=-1e30),
        lambda x: x[:, :, -2:, :],
        lambda x: x[:, :, 1:3, :],
        lambda x: x[..., :9],
        lambda x: x[1:, :, :, :5],
        lambda x: x.mT.mT,
        lambda x: x.to(torch.bool),
        lambda x: torch.cat([x, x], -1),
        lambda x: (x.__setitem__((..., 0), 0), x)[1],
        lambda x: (x[:, 0, -1].zero_(), x)[1],
    ],
)
def test_a_model_may_do_anything_to_its_mask(use, mode):
    attention = cute_attn.integrations.transformers.attention
    with mode():
        masks = [use(mask) for mask in lazy_and_eager_masks()]
        rows, _, queries, keys = masks[1].shape
        inputs = [torch.randn(rows, 2, n, 8) for n in (queries, keys, keys)]
        torch.testing.assert_close(*(attention(None, *inputs, mask)[0] for mask in masks))
        assert masks[0].equal(masks[1])


def test_pretrained_gpt2():
    name = "openai-community/gpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        models = [
            transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention)
            for attention in ("eager", "cute_attn")
        ]
    except OSError:
        pytest.skip(f"cannot download {name}")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(["The capital of France is", "One, two"], padding=True, return_tensors="pt")
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    expected, found = (model.generate(**prompts, **options) for model in models)
    assert found.sequences.equal(expected.sequences)
    assert_agree(found.logits, expected.logits)
