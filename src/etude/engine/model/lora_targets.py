"""Which of a model's weights get an adapter."""

import re
from collections.abc import Iterable

import torch
from peft import LoraConfig
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from etude.engine.model.layers import active_experts, connector_of, decoder_layers, expert_weights
from etude.engine.settings import ModelSettings
from etude.utils.errors import UsageError, suggest

EXPERTS = "experts"


def lora_config(model: PreTrainedModel, settings: ModelSettings) -> LoraConfig:
    """A token meets several experts, so they divide the rank among them."""
    layers = list(decoder_layers(model))
    chosen = layers[-settings.adapted_layers(len(layers), model.get_input_embeddings().embedding_dim) :]
    inside = {id(module) for layer in chosen for module in layer.modules()}
    modules = {name: module for name, module in model.named_modules() if id(module) in inside}
    linear = {name: module for name, module in modules.items() if _takes_adapter(model, name, module)}
    experts = [f"{name}.{own}" for name, module in modules.items() for own in expert_weights(module)]
    known = {_short(name) for name in linear} | ({EXPERTS} if experts else set())
    for short in settings.lora_modules or ():
        if short not in known:
            raise UsageError(f"model.lora_modules: the layers have no {short!r}. {suggest(short, known)}")
    wanted = settings.lora_modules or known
    targets = [name for name in linear if _short(name) in wanted]
    experts = experts if EXPERTS in wanted and settings.lora_experts else []
    connector_layers, connector_weights = _in_connector(model) if settings.train_connector else ([], [])
    rank = max(1, settings.lora_rank // active_experts(model))
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=targets + connector_layers,
        target_parameters=experts + connector_weights or None,
        rank_pattern=dict.fromkeys(experts, rank),
        alpha_pattern=dict.fromkeys(experts, settings.lora_alpha * rank / settings.lora_rank),
        fan_in_fan_out=any(isinstance(linear[name], Conv1D) for name in targets),
    )


def describe_adapted(model: PreTrainedModel, weights: Iterable[torch.Tensor]) -> str:
    """The modules that hold an adapter's `weights`, in a few words."""
    trained, layers = set(map(id, weights)), decoder_layers(model)

    def adapted(module: torch.nn.Module) -> list[str]:
        names = (name for name, weight in module.named_parameters() if id(weight) in trained)
        return [re.sub(r"(\.base_layer)*\.lora_.*", "", name) for name in names]

    by_layer = [adapted(layer) for layer in layers]
    shorts = dict.fromkeys(_short(name) for names in by_layer for name in names)
    text = f"{', '.join(shorts)} in {sum(map(bool, by_layer))} of {len(layers)} layers"
    stack = next(name for name, module in model.named_modules() if module is layers)
    outside = {name for name in adapted(model) if not name.startswith(f"{stack}.")}
    return ", and ".join([text, *sorted(name.removeprefix("model.") for name in outside)])


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _takes_adapter(model: PreTrainedModel, name: str, module: torch.nn.Module) -> bool:
    owner = model.get_submodule(name.rpartition(".")[0])
    # State-space kernels read these weights directly, so an adapter there would be ignored.
    is_read_directly = _short(name) in ("out_proj", "dt_proj") and hasattr(owner, "conv1d")
    return isinstance(module, torch.nn.Linear | Conv1D) and not is_read_directly


def _in_connector(model: PreTrainedModel) -> tuple[list[str], list[str]]:
    """Its linear layers, and the matrices that it holds itself."""
    connector = model.get_submodule(prefix := connector_of(model))
    linear = [
        name for name, each in connector.named_modules(prefix=prefix) if isinstance(each, torch.nn.Linear)
    ]
    own = connector.named_parameters(prefix=prefix, recurse=False)
    return linear, [name for name, weight in own if weight.dim() == 2]
