"""Loads a model and its tokenizer through Transformers."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from etude.engine.device.capacity import require_room
from etude.engine.model.hub import cached_if_offline, cached_snapshot
from etude.engine.model.image_format import ImageFormat
from etude.engine.model.vision import VisionEncoder, refuse_images
from etude.engine.settings import ModelSettings
from etude.engine.text.chat import Chat
from etude.utils.errors import UsageError
from etude.utils.extras import need

_COUNTED: dict[str, int] = {}
_STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# PEFT imports bitsandbytes wherever it is installed, which then warns of a CPU kernel that we never use.
logging.get_logger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


@contextmanager
def loading(settings: ModelSettings, kind: str = "model") -> Iterator[dict[str, object]]:
    """Yields the arguments that every `from_pretrained` needs. Without them Transformers takes the latest
    commit, and offers to run a repository's code.
    """
    with cached_if_offline(settings.name, settings.revision) as snapshot, _explained(settings, kind):
        yield {
            # Given a name, Transformers asks the Hub for an adapter even with local_files_only.
            "pretrained_model_name_or_path": str(snapshot or settings.name),
            "revision": settings.revision,
            "trust_remote_code": settings.trust_remote_code,
            "local_files_only": bool(snapshot),
        }


@contextmanager
def _explained(settings: ModelSettings, kind: str = "model") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"Could not load the {kind} {settings.name!r}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0]
    if isinstance(error, SafetensorError):
        return f"its weights are damaged ({first})."
    if "trust_remote_code" in str(error):
        return (
            "it brings Python code of its own. Only the recipe's model may run that, and only with "
            "model.trust_remote_code=true. Read the code first, and fix its version with model.revision."
        )
    return first


def load_config(settings: ModelSettings) -> PreTrainedConfig:
    with loading(settings) as source:
        return AutoConfig.from_pretrained(**source)


def load_tokenizer(settings: ModelSettings) -> PreTrainedTokenizerBase:
    with loading(settings) as source:
        return AutoTokenizer.from_pretrained(**source)


def empty_model(config: PreTrainedConfig, settings: ModelSettings) -> PreTrainedModel:
    """Its modules, without weights."""
    with _explained(settings), torch.device("meta"):
        return model_class(config, settings).from_config(
            copy.deepcopy(config), trust_remote_code=settings.trust_remote_code
        )


def sees(config: PreTrainedConfig, settings: ModelSettings) -> bool:
    """Whether it loads as a vision-language model."""
    as_text = settings.load_as == "causal_lm" and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    has_encoder = getattr(config, "vision_config", None) is not None and hasattr(config, "image_token_id")
    return has_encoder and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not as_text


def model_class(
    config: PreTrainedConfig, settings: ModelSettings
) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    return AutoModelForImageTextToText if sees(config, settings) else AutoModelForCausalLM


def count_parameters(config: PreTrainedConfig, settings: ModelSettings) -> int:
    """Without loading them. None are counted in a model that comes quantised, whose width is its own."""
    if getattr(config, "quantization_config", None):
        return 0
    if (key := settings.load_as + config.to_json_string(use_diff=False)) not in _COUNTED:
        _COUNTED[key] = empty_model(config, settings).num_parameters()
    return _COUNTED[key]


def load_language_model(
    settings: ModelSettings,
    dtype: torch.dtype,
    device: torch.device,
    source: dict[str, Any],
    shards: int | None = None,
) -> PreTrainedModel:
    """With dropout off. `source` comes from `loading`.

    A model that is to be cut into `shards` stays on the host, and perhaps in the dtype of its files.
    """
    options = _four_bit_options(dtype, device) if settings.quantization else {}
    with no_progress_bars():
        config = AutoConfig.from_pretrained(**source)
        require_room(
            f"The model {settings.name}",
            count_parameters(config, settings)
            * (0.5 if settings.quantization else dtype.itemsize)
            / (shards or 1),
            device,
            "Use a smaller model, or see what hardware.precision=bf16 and model.quantization=4bit would save "
            "with `etude train --dry-run`.",
        )
        # PyTorch's fused attention cannot cap scores.
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"
        load = partial(model_class(config, settings).from_pretrained, **source, **options)
        # A starting adapter is merged or cast as it loads, so it needs the model in its final dtype.
        model = _mapped(load, settings, dtype) if shards and not settings.adapter else load(dtype=dtype)
        if not settings.quantization and not shards:
            model.to(device)
    for module in model.modules():
        # On a CPU with bf16, bitsandbytes would repack 4-bit weights for a kernel that has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model.eval()


def _mapped(
    load: Callable[..., PreTrainedModel], settings: ModelSettings, dtype: torch.dtype
) -> PreTrainedModel:
    """The model in the dtype of its files, where that rounds nothing. Its weights are then memory maps."""
    model = load(dtype="auto")
    if _stored_dtypes(cached_snapshot(settings.name, settings.revision) or Path(settings.name)) != {
        model.dtype
    }:
        return load(dtype=dtype)
    # The buffers that are in no file were computed in the files' dtype.
    with init_empty_weights(include_buffers=False):
        exact = model_class(model.config, settings).from_config(
            copy.deepcopy(model.config), dtype=dtype, trust_remote_code=settings.trust_remote_code
        )
    for name, buffer in exact.named_non_persistent_buffers():
        model.get_buffer(name).data = buffer
    return model


def _stored_dtypes(folder: Path) -> set[torch.dtype | None]:
    """Of the floating-point tensors in its safetensors files."""
    names = set()
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            names |= {opened.get_slice(key).get_dtype() for key in opened.keys()}  # noqa: SIM118
    return {_STORED_DTYPES.get(name) for name in names if "F" in name}


def load_model(
    settings: ModelSettings, dtype: torch.dtype, device: torch.device, shards: int | None = None
) -> tuple[PreTrainedModel, Chat]:
    """The language model and its chat format."""
    with loading(settings) as source:
        model = load_language_model(settings, dtype, device, source, shards)
        chat = _chat(model.config, model.generation_config, settings, source)
    if chat.images and shards:
        refuse_images(model, "A sharded model cannot read images. Set hardware.shard=false.")
    elif chat.images:
        VisionEncoder(model, chat.images, settings.train_connector)
    return model, chat


def load_chat(settings: ModelSettings) -> Chat:
    """The model's chat format without its weights."""
    with loading(settings) as source:
        config = AutoConfig.from_pretrained(**source)
        options = dict(source)
        name, _ = options.pop("pretrained_model_name_or_path"), options.pop("trust_remote_code")
        try:
            generation = GenerationConfig.from_pretrained(name, **options)
        except OSError:  # Transformers does the same when it loads a model that has no such file.
            generation = GenerationConfig.from_model_config(config)
        return _chat(config, generation, settings, source)


def _chat(
    config: PreTrainedConfig, generation: GenerationConfig, settings: ModelSettings, source: dict[str, object]
) -> Chat:
    tokenizer = AutoTokenizer.from_pretrained(**source)
    images = ImageFormat(config, tokenizer, settings, source) if sees(config, settings) else None
    if images and images.chat_template and (settings.load_as == "checkpoint" or not tokenizer.chat_template):
        tokenizer.chat_template = images.chat_template  # The tokenizer's own may be for text alone.
    eos = generation.eos_token_id
    eos_ids = [] if eos is None else [eos] if isinstance(eos, int) else eos
    return Chat(tokenizer, settings.template_args, eos_ids, images, settings.chat_format)


def _four_bit_options(dtype: torch.dtype, device: torch.device) -> dict[str, object]:
    need("bitsandbytes", "4bit")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": config, "device_map": {"": device}}


def context_limit(model: PreTrainedModel, settings: ModelSettings) -> int:
    """The most tokens that a prompt and its reply may hold together."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the longest row changes every other row's position encoding.
        limit = rope.get("original_max_position_embeddings", limit)
    if settings.max_context and limit and settings.max_context > limit:
        raise UsageError(f"model.max_context is {settings.max_context}, but the model takes {limit} tokens.")
    return settings.max_context or limit or 32768
