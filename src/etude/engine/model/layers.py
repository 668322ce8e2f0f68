"""Finds the parts of a Transformers model: its stack of layers, recurrent modules, experts and connector."""

import inspect
from contextlib import suppress

import torch
from torch.nn import Module, ModuleList
from transformers import PreTrainedModel

from etude.utils.errors import UsageError

_CONNECTORS = ("connector", "multi_modal_projector", "embed_vision", "visual.merger")


def language_model(model: PreTrainedModel) -> Module:
    """Without the head, and without the encoders of a multimodal model."""
    base = model.base_model
    return getattr(base, "language_model", None) or getattr(base, "text_model", None) or base


def decoder_layers(model: PreTrainedModel) -> ModuleList:
    """The stack of blocks: the list of modules that holds the most weights."""
    lists = [module for module in language_model(model).modules() if isinstance(module, ModuleList)]
    if not lists:
        raise UsageError(f"{type(model).__name__} has no stack of layers that Etude can find.")
    return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


def recurrent_modules(layers: Module) -> list[Module]:
    """Linear attention, state-space models and short convolutions. Each convolves, and takes the cache."""
    return [
        module
        for module in layers.modules()
        if hasattr(module, "layer_idx")
        and any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        and "cache" in inspect.signature(type(module).forward).parameters
    ]


def expert_weights(module: Module) -> dict[str, torch.nn.Parameter]:
    """If it is a layer's routed experts, its weights that have a matrix for each of them."""
    if not hasattr(module, "num_experts"):
        return {}
    own = module.named_parameters(recurse=False)
    return {name: weight for name, weight in own if weight.dim() == 3 and weight.dtype.itemsize > 1}


def has_experts(module: Module) -> bool:
    return any(map(expert_weights, module.modules()))


def active_experts(model: PreTrainedModel) -> int:
    """How many experts a token visits in a layer."""
    config = model.config.get_text_config()
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1


def connector_of(model: PreTrainedModel) -> str:
    """The name of the module that maps the vision encoder's output into the language model."""
    for name in (f"{model.base_model_prefix}.{each}" for each in _CONNECTORS):
        with suppress(AttributeError):
            model.get_submodule(name)
            return name
    raise UsageError(f"model.train_connector is set, but Etude finds none in {type(model).__name__}.")
