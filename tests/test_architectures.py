"""A sample of tests/architectures.py: one or two architectures of each kind that has gone wrong."""

import copy

import pytest
import torch
from support import calls_to_us

import cute_attn

transformers = pytest.importorskip("transformers")

import architectures  # noqa: E402
import tiny_inputs  # noqa: E402
import tiny_models  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# These change the mask, pass keywords of their own, or are neither text nor decoders.
ON_OURS = "deepseek_v4 deepseek_v32 doge gemma4_text inkling2_text llama4_text longt5 modernbert"
ON_OURS += " pegasus_x bridgetower moonshine_streaming git qwen2_5_vl clip vit whisper wav2vec2"
ON_ITS_OWN = "bloom xglm mpnet roformer mpt gpt_neo flava"
EITHER = "codegen falcon gptj"  # Later releases of transformers moved these to its interface.
SAMPLE = {name: [architectures.ON_OURS] for name in ON_OURS.split()}
SAMPLE |= {name: [architectures.ON_ITS_OWN] for name in ON_ITS_OWN.split()}
SAMPLE |= {name: [architectures.ON_OURS, architectures.ON_ITS_OWN] for name in EITHER.split()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SAMPLE)
def test_equals_eager(device, name):
    if name not in tiny_models.architectures():
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        verdict, grounds = architectures.compare(name, device)
    assert verdict in SAMPLE[name], grounds


def test_the_sweep_finds_a_mask_that_is_dropped(monkeypatch):
    monkeypatch.setattr(cute_attn.integrations.transformers.masks, "make_mask", lambda **_: None)
    verdict = architectures.compare("bloom")[0]
    monkeypatch.undo()
    cute_attn.integrations.transformers.register()
    assert verdict == architectures.WRONG


@pytest.mark.parametrize("how", ["built", "switched", "built from its config"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_vision_tower_passes_offsets(device, how):
    cute_attn.integrations.transformers.register()
    kind = transformers.Qwen2_5_VLForConditionalGeneration
    config = tiny_models.tiny_config(kind, tiny_models.TWO_HEADS)
    model = tiny_models.build(kind, config, "eager" if how == "switched" else "cute_attn", device)
    if how == "switched":
        model.set_attn_implementation("cute_attn")
    elif how == "built from its config":
        model = kind(copy.deepcopy(model.config)).to(device)
    tower = model.model.visual
    inputs = {name: x.to(device) for name, x in next(tiny_inputs.candidates(tower)).items()}
    with calls_to_us() as calls:
        found = tower(**inputs).pooler_output
    assert calls == ["varlen_forward"] * len(tower.blocks)
    model.set_attn_implementation("eager")
    with calls_to_us() as calls, torch.backends.cudnn.flags(enabled=True):
        torch.testing.assert_close(found, tower(**inputs).pooler_output, atol=1e-4, rtol=1e-4)
    assert not calls
