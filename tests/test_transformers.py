"""Models of transformers on cute_attn, against their eager attention."""

import copy

import pytest
import torch
from support import calls_to_us

import cute_attn
from cute_attn import accuracy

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
    "vit": (
        transformers.AutoModelForImageClassification,
        WIDTHS | {"image_size": 40, "patch_size": 8},
    ),
}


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
@pytest.mark.parametrize("name", MODELS)
def test_training(device, name, padding):
    eager, ours = pair(name, device)
    inputs = batch(name, device, padding)
    with calls_to_us() as calls:
        found = loss_and_gradients(ours, **inputs)
    assert calls.count("forward") == calls.count("backward") == (6 if name == "t5" else 2)
    assert_agree(found, loss_and_gradients(eager, **inputs))


@pytest.mark.parametrize("name", MODELS)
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
