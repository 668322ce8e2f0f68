"""Another model that scores the actor's tokens, as in distillation."""

import logging

import torch

from etude.core.update import Role
from etude.engine.backbone import Backbone
from etude.engine.device.hardware import Hardware
from etude.engine.model.loading import (
    context_limit,
    load_config,
    load_language_model,
    load_tokenizer,
    loading,
    sees,
)
from etude.engine.model.roles import Copies
from etude.engine.model.vision import refuse_images
from etude.engine.settings import HardwareSettings, ModelSettings
from etude.utils.errors import UsageError


def load_teacher(
    role: Role, actor: ModelSettings, hardware: Hardware, settings: HardwareSettings
) -> Backbone:
    """It reads the actor's own ids, chat template included, and is whole on every rank."""
    own = ModelSettings.parse({"name": role.model, "adapter": role.adapter, "train": "full"}, "method")
    _require_same_tokens(role, own, actor)
    with loading(own) as source:
        model = load_language_model(own, hardware.dtype, hardware.device, source)
    # Models of one family pad their embeddings to different sizes, with rows that no text has.
    if (rows := load_config(actor).get_text_config().vocab_size) != model.config.get_text_config().vocab_size:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model.resize_token_embeddings(rows)
    if sees(load_config(actor), actor):
        refuse_images(model, f"The role {role.name!r} has a model of its own, which cannot score images.")
    roles = Copies(model, own, [role])
    teacher = Backbone(model, roles, context_limit(model, own), hardware, settings, job="learning")
    if teacher.fallback:
        logging.getLogger("etude").warning(
            f"Warning: {own.name} runs more slowly, because {teacher.fallback}."
        )
    return teacher


def _require_same_tokens(role: Role, own: ModelSettings, actor: ModelSettings) -> None:
    refusal = f"The role {role.name!r} cannot score the tokens of {actor.name} with {own.name}"
    ours, theirs = load_tokenizer(actor).get_vocab(), load_tokenizer(own).get_vocab()
    if differing := sorted({token for token, _ in ours.items() ^ theirs.items()}):
        raise UsageError(
            f"{refusal}: their tokenizers disagree on {len(differing):,} tokens, such as {differing[0]!r}. "
            "Choose a model with the same tokenizer, as a rule a larger one of the same family."
        )
