"""Tiny random models of the families that people use, each with its real chat template from TRL's copies."""

import functools
import importlib.util
import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import tiny
import torch
import transformers

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONTROL = re.compile(
    r"<\|[^<>\s]+>|<[^<>\s]+\|>|<\uff5c[^<>\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</s>|</assistant>"
)


@dataclass(frozen=True)
class Family:
    """Without a `template` it has the tests' own. A vision-language model has its text model's `config`."""

    model_type: str
    template: str | None
    config: dict = field(default_factory=dict)
    vision: "Vision | None" = None


@dataclass(frozen=True)
class Vision:
    """`tokens` are the tokenizer's, `ids` those that the configuration names, and `top` its other keys."""

    config: dict
    tokens: dict
    ids: dict
    image_processor: dict
    processor: dict = field(default_factory=dict)
    top: dict = field(default_factory=dict)


def _rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **more}}


_HEAD = {"head_dim": 8}
_WINDOWS = {**_HEAD, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {
    **_HEAD,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA_MOE = {**_DELTA, **_MOE, "num_experts": 4, "shared_expert_intermediate_size": 16}
_MROPE = _rope(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=1.0)
_MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 8,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 16,
}
_CONV = {"layer_types": ["conv", "full_attention"] * 2}
_GEMMA4 = {
    **_WINDOWS,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 320,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 32, "depth": 2, "num_heads": 2, "out_hidden_size": 32}


def _qwen(**tower):
    return Vision(
        {**_QWEN_TOWER, "patch_size": 4, **tower},
        {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
        {"image_token_id": "image_token", "video_token_id": "video_token"},
        {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "size": {"shortest_edge": 64, "longest_edge": 4096},
        },
    )


FAMILIES = {
    "Llama 3": Family("llama", "llama3_1"),
    "Qwen2.5": Family("qwen2", "qwen2_5"),
    "Qwen3": Family("qwen3", "qwen3", _HEAD),
    "Mistral": Family("mistral", "mistral", {"sliding_window": 6}),
    "Gemma 2": Family("gemma2", "gemma", {**_WINDOWS, "attn_logit_softcapping": 0.2}),
    "Phi-4": Family("phi3", "phi4_mini"),
    "OLMo 3": Family("olmo3", "olmo3_instruct", _WINDOWS),
    "Command R7B": Family("cohere2", "cohere2", _WINDOWS),
    "Mixtral": Family("mixtral", "mistral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "Qwen3-MoE": Family("qwen3_moe", "qwen3", {**_MOE, "num_experts": 4}),
    "gpt-oss": Family(
        "gpt_oss", "gptoss", {**_WINDOWS, **_rope(), "num_local_experts": 4, "num_experts_per_tok": 2}
    ),
    "GLM-4.5": Family("glm4_moe", "glm4moe", {**_HEAD, **_MOE, "n_routed_experts": 4}),
    "Qwen3-Next": Family("qwen3_next", "qwen3_coder_next", _DELTA_MOE),
    "LFM2": Family("lfm2", "lfm2_2_5", _CONV),
    "LFM2-MoE": Family("lfm2_moe", "lfm2_2_5", {**_CONV, **_MOE, "num_experts": 4, "num_dense_layers": 1}),
    "Granite 4": Family(
        "granitemoehybrid",
        None,
        {
            **_MAMBA,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "num_local_experts": 4,
            "shared_intermediate_size": 16,
        },
    ),
    "Nemotron 3": Family(
        "nemotron_h",
        "nemotron_3_nano",
        {
            **_HEAD,
            "layers_block_type": ["linear_attention", "full_attention", "linear_attention", "mlp"],
            "mamba_num_heads": 8,
            "mamba_head_dim": 8,
            "ssm_state_size": 8,
            "n_groups": 1,
        },
    ),
    "Falcon-H1": Family("falcon_h1", None, {**_MAMBA, "mamba_d_ssm": 64}),
    "Mamba-2": Family(
        "mamba2", None, {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 16}
    ),
    "Mamba": Family("mamba", None, {"state_size": 4}),
    "Jamba": Family(
        "jamba", None, {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 4}
    ),
    "BLOOM": Family("bloom", None),
    "Qwen2.5-VL": Family(
        "qwen2_5_vl",
        "qwen2_5_vl",
        _rope(mrope_section=[2, 1, 1]),
        _qwen(window_size=16, fullatt_block_indexes=[1]),
    ),
    "Qwen3-VL": Family(
        "qwen3_vl",
        "qwen3_vl",
        {**_HEAD, **_MROPE},
        _qwen(deepstack_visual_indexes=[0, 1], num_position_embeddings=16),
    ),
    "Qwen3.5": Family("qwen3_5", "qwen3_5_think", {**_DELTA, **_MROPE}, _qwen(num_position_embeddings=16)),
    "Gemma 3": Family(
        "gemma3",
        "gemma3",
        _WINDOWS,
        Vision(
            {**_TOWER, "image_size": 24, "patch_size": 4},
            {
                "image_token": "<image_soft_token>",
                "boi_token": "<start_of_image>",
                "eoi_token": "<end_of_image>",
            },
            {
                "image_token_index": "image_token",
                "boi_token_index": "boi_token",
                "eoi_token_index": "eoi_token",
            },
            {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
            {"image_seq_length": 9},
            {"mm_tokens_per_image": 9},
        ),
    ),
    "Gemma 4": Family(
        "gemma4",
        "gemma4_v10",
        {**_GEMMA4, "use_bidirectional_attention": "vision"},
        Vision(
            {
                **_TOWER,
                "num_key_value_heads": 2,
                "head_dim": 8,
                "patch_size": 2,
                "position_embedding_size": 256,
            },
            {
                "image_token": "<|image|>",
                "boi_token": "<|image>",
                "eoi_token": "<image|>",
                "audio_token": "<|audio|>",
                "boa_token": "<|audio>",
                "eoa_token": "<audio|>",
            },
            {"image_token_id": "image_token"},
            {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
            top={"audio_config": None},
        ),
    ),
    "Mistral 3": Family(
        "mistral3",
        "mistral_medium_3_5",
        {**_HEAD, "model_type": "mistral", "sliding_window": None},
        Vision(
            {**_TOWER, "model_type": "pixtral", "head_dim": 8, "image_size": 64, "patch_size": 4},
            {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
            {"image_token_index": "image_token"},
            {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 64}, "patch_size": 4},
            {"patch_size": 4, "spatial_merge_size": 2},
        ),
    ),
    "SmolVLM": Family(
        "smolvlm",
        "smolvlm",
        {"model_type": "llama"},
        Vision(
            {**_TOWER, "image_size": 16, "patch_size": 4},
            {
                "image_token": "<image>",
                "fake_image_token": "<fake_token_around_image>",
                "global_image_token": "<global-img>",
            },
            {"image_token_id": "image_token"},
            {
                "image_processor_type": "SmolVLMImageProcessor",
                "size": {"longest_edge": 64},
                "max_image_size": {"longest_edge": 16},
            },
            {"image_seq_len": 4},
        ),
    ),
}
SEEING = [name for name, family in FAMILIES.items() if family.vision]


def tokenizer_for(template, **tokens):
    """On single bytes, with a control token for each mark that looks like one."""
    source = (TEMPLATES / f"{template}.jinja").read_text("utf-8")
    tokenizer = tiny.tokenizer(source, **({"extra_special_tokens": tokens} if tokens else {}))
    marks = [mark for mark in CONTROL.findall(source) if not re.search(r"['{+]|DSML", mark)]
    tokenizer.add_special_tokens({"bos_token": "<|bos|>", "extra_special_tokens": sorted(set(marks))})
    return tokenizer


@functools.cache
def model_of(name):
    """The folder of a saved model. Weights that start equal or at zero would hide a mistake, so all move."""
    family, folder = FAMILIES[name], Path(tempfile.mkdtemp(dir=tiny.HOME))
    vision = family.vision
    tokenizer = (
        tokenizer_for(family.template, **vision.tokens if vision else {})
        if family.template
        else tiny.tokenizer()
    )
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 4, "max_position_embeddings": 8192}
    config, kind = {**tiny.SIZES, **sizes, **family.config}, transformers.AutoModelForCausalLM
    if vision:
        ids = {
            key: tokenizer.convert_tokens_to_ids(vision.tokens[token]) for key, token in vision.ids.items()
        }
        config = {"text_config": config, "vision_config": dict(vision.config), **ids, **vision.top}
        kind = transformers.AutoModelForImageTextToText
        (folder / "preprocessor_config.json").write_text(json.dumps(vision.image_processor))
        (folder / "processor_config.json").write_text(json.dumps(vision.processor))
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family.model_type, **config))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn(weight.shape)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
