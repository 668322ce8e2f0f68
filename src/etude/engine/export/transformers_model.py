"""Writes a trained actor so that Transformers and PEFT load it without Etude."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import GenerationConfig

from etude.core.update import Role
from etude.engine.model.checkpoint_io import load_state
from etude.engine.model.loading import load_model, no_progress_bars
from etude.engine.model.roles import Adapters, build_roles
from etude.engine.settings import ModelSettings
from etude.engine.text.chat import Chat
from etude.engine.text.supplied import with_defaults

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def write_model(
    folder: Path,
    model: ModelSettings,
    speakers: Sequence[Role],
    checkpoint: Path,
    merge: bool,
    temperature: float,
    precision: str = "fp32",
) -> Chat:
    """`precision` is that of a whole model. The adapter is added in fp32, so it is rounded only once."""
    base, chat = load_model(model, torch.float32, torch.device("cpu"))
    if model.quantization and merge:
        base = base.dequantize(torch.float32)  # The adapter was trained on the rounded weights.
    roles = build_roles(base, model, speakers, seed=0)
    load_state(checkpoint, roles.trained)
    if isinstance(roles, Adapters) and not merge:
        roles.save_adapters(folder)
    else:
        with no_progress_bars():
            roles.merged().to(DTYPES[precision]).save_pretrained(folder)
    chat.tokenizer.chat_template = with_defaults(chat.tokenizer.chat_template, model.template_args)
    chat.tokenizer.save_pretrained(folder)
    if chat.images:
        chat.images.save(folder)
    # The policy that was trained, in place of the base model's sampling settings.
    GenerationConfig(
        do_sample=True,
        temperature=temperature,
        top_k=0,
        top_p=1.0,
        bos_token_id=chat.tokenizer.bos_token_id,
        eos_token_id=sorted(chat.stop_ids),
        pad_token_id=chat.end_id if chat.tokenizer.pad_token_id is None else chat.tokenizer.pad_token_id,
    ).save_pretrained(folder)
    return chat
