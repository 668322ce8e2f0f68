"""From final hidden states to logits, for all of the vocabulary or a few of its rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from etude.engine.hardware import Hardware
from etude.engine.shortcuts import project


def head_is_trained(model: Any) -> bool:
    return any(weight.requires_grad for weight in model.get_output_embeddings().parameters())


def output_logits(model: Any, states: Tensor, columns: Tensor | None, hardware: Hardware) -> Tensor:
    """fp32 logits. The probe catches a model that treats its logits in a way not listed here."""
    head = model.get_output_embeddings()
    if columns is not None and type(head) is torch.nn.Linear:
        bias = None if head.bias is None else head.bias.index_select(0, columns).float()
        logits = linear(states.float(), head.weight.index_select(0, columns).float(), bias)
    else:
        with hardware.autocast():
            plain = type(head) is torch.nn.Linear
            logits = project(states, head.weight, head.bias) if plain else head(states)
        logits = (logits if columns is None else logits.index_select(1, columns)).float()
    config = model.config.get_text_config()
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits
