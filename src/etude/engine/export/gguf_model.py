"""Converts a whole Transformers model to GGUF, for Llama and its like with a byte-level tokenizer."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from etude.engine.text.chat import Chat
from etude.utils.errors import RunError, UsageError
from etude.utils.extras import need

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_OTHERWISE = "Give llama.cpp's own converter with --converter PATH/convert_hf_to_gguf.py."


def check_convertible(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    need("gguf", "gguf")
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if config.model_type not in _ARCHITECTURES or rope not in ("default", "llama3"):
        raise UsageError(
            f"Etude writes GGUF for {', '.join(_ARCHITECTURES)}, with their usual positions. {_OTHERWISE}"
        )
    _splitting(tokenizer)


def write_gguf(source: Path, file: Path, chat: Chat, precision: str) -> None:
    """`source` holds the model in fp32."""
    gguf, config = need("gguf", "gguf"), AutoConfig.from_pretrained(source)
    architecture, kind = _ARCHITECTURES[config.model_type], gguf.GGMLQuantizationType[_TYPES[precision]]
    writer = gguf.GGUFWriter(file, architecture, use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if precision == "fp32" else f"MOSTLY_{kind.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    _add_vocabulary(writer, chat, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in _weights(source, config):
        # llama.cpp takes vectors only in fp32, and a row must be whole blocks.
        own = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        own = gguf.GGMLQuantizationType.F16 if weight.shape[-1] % gguf.GGML_QUANT_SIZES[own][0] else own
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), gguf.quantize(weight, own), raw_dtype=own
        )
    if config.rope_parameters["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", _stretches(config))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_with(converter: Path, source: Path, file: Path, precision: str) -> None:
    words = [sys.executable, converter, source, "--outfile", file, "--outtype", _TYPES[precision].lower()]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RunError(f"{converter} failed: {done.stderr.strip()[-500:]}")


def _head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_shape(writer: Any, config: PreTrainedConfig) -> None:
    writer.add_block_count(config.num_hidden_layers)
    # llama.cpp's Llama has no window, and within one it needs none.
    writer.add_context_length(getattr(config, "sliding_window", None) or config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_width(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)


def _add_vocabulary(writer: Any, chat: Chat, size: int) -> None:
    tokenizer, kinds = chat.tokenizer, need("gguf", "gguf").TokenType
    words, added = {n: word for word, n in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder

    def kind_of(number: int) -> int:
        if number in added:
            return kinds.CONTROL if added[number].special else kinds.USER_DEFINED
        return kinds.NORMAL if number in words else kinds.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitting(tokenizer))
    writer.add_token_list([words.get(number, f"[PAD{number}]") for number in range(size)])
    writer.add_token_types(list(map(kind_of, range(size))))
    writer.add_token_merges([" ".join(pair) for pair in _backend(tokenizer)["model"]["merges"]])
    writer.add_eos_token_id(chat.end_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def _backend(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _splitting(tokenizer: PreTrainedTokenizerBase) -> str:
    """llama.cpp's name for the way that text is cut before its pieces are merged."""
    given = _backend(tokenizer)["pre_tokenizer"] or {}
    steps = given.get("pretokenizers", [given])
    kinds = [step.get("type") for step in steps]
    if kinds in (["ByteLevel"], ["Digits", "ByteLevel"]):
        return "gpt-2" if len(kinds) == 1 else "smollm"
    pattern = steps[0]["pattern"].get("Regex", "") if kinds == ["Split", "ByteLevel"] else ""
    for name, digits in (("llama-bpe", r"\p{N}{1,3}"), ("qwen2", r"\p{N}")):
        if rf"[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}|" in pattern:
            return name
    raise UsageError(f"Etude does not know llama.cpp's name for this model's tokenizer. {_OTHERWISE}")


def _weights(source: Path, config: PreTrainedConfig) -> Iterator[tuple[str, np.ndarray]]:
    """llama.cpp's Llama turns neighbouring numbers of a head, where Transformers turns its two halves."""
    for file in sorted(source.glob("*.safetensors")):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                weight: torch.Tensor = opened.get_tensor(name)
                if _ARCHITECTURES[config.model_type] == "llama" and name.split(".")[-2] in (
                    "q_proj",
                    "k_proj",
                ):
                    weight = (
                        weight.unflatten(0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).flatten(0, 2)
                    )
                yield name, weight.contiguous().numpy()


def _stretches(config: PreTrainedConfig) -> np.ndarray:
    """By how much Llama 3 slows each rotary frequency."""
    rope, width = config.rope_parameters, _head_width(config)
    turns = rope["original_max_position_embeddings"] / (
        2 * math.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    )
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clip(
        0, 1
    )
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
