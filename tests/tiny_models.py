"""Builds any architecture of transformers tiny, by shrinking its default config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

GENERATORS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")
MOST_PARAMETERS = 70_000_000
VOCABULARY = 300

# Each rule gives the most that the fields of some names may be.
SHALLOW = {r"(num|n)_(?!feat|conv)(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks": 2}
SMALL = SHALLOW | {
    r"(\w+_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base|\w+_group_vocab": VOCABULARY,
    r"(\w+_)?intermediate_(size|dim)(_mlp)?|(\w+_)?ffn?_(dim|hidden_size)|d_ff|dff|mlp_dim": 64,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num|index_kpool": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k|index_num_heads": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|local_attention|attention_chunk_size|index_topk": 8,
    r"num_kv_shared_layers": 0,
}
NARROW = {
    r"(\w+_)?hidden_(size|dim)|d_model|n_embd|(\w+_)?embed(ding)?_(dim|size)|dim|emb_dim": 64,
    r"d_embed|d_latents|hidden_size_global|adapter_in_dim|projection_dim": 64,
    r"(\w+_)?attention_heads|(num|n)_heads?|\w+coder_num_heads|mamba_(n|num)_heads": 4,
    r"(\w+_)?num_(\w+_)?(key_value|kv)_heads|linear_num_\w+_heads|index_n_heads": 2,
    r"(\w+_)?head_dim|d_kv|d_head|\w+_lora_rank|kv_channels|mamba_d_state|state_size": 16,
    r"rotary_dim|qk_rope_head_dim|qk_nope_head_dim": 8,
    r"mamba_d_head|mamba_head_dim": 32,
}
UNGROUPED = {names: 4 if "key_value" in names else most for names, most in NARROW.items()}
WIDE_HEADS = {names: most for names, most in NARROW.items() if not 8 <= most <= 16}
TWO_HEADS = SMALL | {r"out_hidden_size|\w+_lora_rank": 256}
# Some architectures tie their widths to other fields, so the later of these shrink less.
ATTEMPTS = (SMALL | NARROW, SMALL | UNGROUPED, SMALL | WIDE_HEADS, TWO_HEADS, SMALL, SHALLOW, {})

# Some default configs leave these open, though their models need them.
REQUIRED = {"vocab_size": VOCABULARY, "num_experts_per_tok": 2, "n_routed_experts": 4}
REQUIRED |= {
    "n_shared_experts": 1,
    "num_experts": 4,
    "moe_intermediate_size": 64,
    "top_k_experts": 2,
}


def _rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | parameters}


# By a pattern of model types: what no rule finds, and what a default config would leave untested.
FIELDS = {
    r"bamba": {"attn_layer_indices": [1]},
    r"chameleon|emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    r"dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    r"esm": {"pad_token_id": 1, "mask_token_id": 2},
    r"gemma4(_unified)?_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
    },
    r"glm(4v|_image)_text": _rope(mrope_section=[2, 3, 3]),
    r"glm4v_moe_text": _rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5),
    r"granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    r"hunyuan_v1_\w+|hunyuan_vl_text|ministral": {"head_dim": 16},
    r"jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    r"lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    r"mamba2": {"num_heads": 8, "n_groups": 1},
    r"mimi": {
        "upsample_groups": 64,
        "codebook_dim": 64,
        "vector_quantization_hidden_dimension": 64,
    },
    r"molmo[23]_adapter": {"vision_feature_layer": [1, 0]},
    r"moonshine_streaming": {"num_key_value_heads": 4},
    r"musicgen(_melody)?_decoder": {"num_codebooks": 1},
    r"qwen(2_5_omni|3_omni_moe)_thinker": {"vision_start_token_id": 2},
    r"recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64, "attention_window_size": 8},
    r"xmod": {"default_language": "en_XX"},
    r"mgp-str|vitpose_backbone": {"image_size": [64, 64]},
    r"falcon_h1": {"mamba_d_ssm": 128, "mamba_chunk_size": 8},
    r"zamba": {
        "num_hidden_layers": 5,
        "attn_layer_offset": 1,
        "attn_layer_period": 3,
        "layers_block_type": None,
    },
    r"zamba2": {"layers_block_type": ["mamba", "hybrid"], "hybrid_layer_ids": [1], "chunk_size": 8},
    r"step3p\w+": {"sliding_window": 8},
}


def architectures():
    """For each model type, the class that can generate, or else the bare model's."""

    def table(kind):
        return getattr(auto, f"MODEL_FOR_{kind}_MAPPING_NAMES", {})

    tables = [*map(table, ("CAUSAL_LM", *GENERATORS)), auto.MODEL_MAPPING_NAMES]
    tables += [
        x for name, x in sorted(vars(auto).items()) if re.fullmatch(r"MODEL_\w+_NAMES", name)
    ]
    found = {}
    for each in tables:
        for model_type, name in each.items():
            # The decoder of BART or BERT is only a part, or a rare use, of the architecture.
            has_more = any(model_type in table(kind) for kind in ("MASKED_LM", *GENERATORS))
            label = f"{model_type}/decoder" if each is tables[0] and has_more else model_type
            found.setdefault(label, name if isinstance(name, str) else name[0])
    return dict(sorted(found.items()))


def _two_heads(config):
    """Narrows a config without changing its head dim, to which rotary sections may be tied."""
    names = [x for x in ("num_attention_heads", "num_heads") if x in vars(config)]
    width = next((x for x in ("embed_dim", "hidden_size") if x in vars(config)), None)
    if not names or not width or type(heads := getattr(config, names[0])) is not int:
        return {}
    fields = {names[0]: 2, width: getattr(config, width) // heads * 2}
    return fields | {x: 2 for x in ("num_key_value_heads", "num_kv_heads") if x in vars(config)}


def _fewer_layers(config, fields):
    """Keeps one layer of each kind, and cuts the lists that have an entry for each layer."""
    kinds = list(dict.fromkeys(vars(config).get("layer_types") or ()))
    for name in [x for x in fields if re.fullmatch("num_(hidden_)?layers", x)]:
        fields[name] = max(len(kinds), fields[name])
        for other, value in config.to_dict().items():
            if isinstance(value, list) and len(value) == getattr(config, name):
                fields[other] = (kinds * 2 if other == "layer_types" else value)[: fields[name]]


def _shrunk(config, rules):
    """The keywords that make a config like this one, but small."""
    fields = _two_heads(config) if rules is TWO_HEADS else {}
    for name, value in config.to_dict().items():
        limits = [most for names, most in rules.items() if re.fullmatch(names, name)]
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            # A backbone's stages are tied to the widths of what follows it.
            is_kept = name in ("backbone_config", "audio_encoder") or not rules
            fields[name] = (
                value if is_kept else _shrunk(part, rules) | {"model_type": part.model_type}
            )
            if is_kept and type(value.get("image_size")) is int:
                value["image_size"] = min(value["image_size"], 256)
        elif limits and type(value) is int:
            fields[name] = min(value, limits[-1])
        elif value is None and name in REQUIRED:
            fields[name] = REQUIRED[name]
        elif re.search("token_(id|index)$", name) and type(value) is int and value >= VOCABULARY:
            fields[name] = VOCABULARY - 1 - len(fields)
        elif name == "depths" and rules and isinstance(value, list | tuple):
            fields[name] = [min(x, 2) for x in value]
    _fewer_layers(config, fields)
    if rules.keys() >= NARROW.keys():
        if (
            type(patch := vars(config).get("patch_size"))
            is type(vars(config).get("image_size"))
            is int
        ):
            fields["image_size"] = min(config.image_size, 12 * patch)
        if "head_dim" in fields and "qk_rope_head_dim" in fields:
            fields["head_dim"] = fields["qk_rope_head_dim"]
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = fields.get("num_attention_heads", 4)
    for types, own in FIELDS.items():
        fields |= copy.deepcopy(own) if re.fullmatch(types, config.model_type) else {}
    return fields


def tiny_config(kind, rules, **fields):
    """Raises if these rules do not give a valid config, or a small model."""
    config = kind.config_class(**_shrunk(kind.config_class(), rules) | fields)
    with torch.device("meta"):
        model = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
    if sum(x.numel() for x in model.parameters()) > MOST_PARAMETERS:
        raise ValueError("the model is too large")
    return config


def build(kind, config, implementation, device):
    """Its weights are large enough to make attention sharp, and no gate is closed."""
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation)
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in (x for x in model.parameters() if x.is_floating_point() and x.numel()):
            if weight.dim() > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif weight.abs().max() < 0.01:
                weight.normal_(std=0.2)
    if model.can_generate() and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 0
    return model.float().to(device).eval()
