"""What a model's configuration and modules say of the paths that it can take, even without its weights."""

import copy

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from etude.engine.forward.recurrent import continues_from_state
from etude.engine.kernels.attention.layout import Unsupported
from etude.engine.model.layers import decoder_layers, recurrent_modules

_ATTENTION_KINDS = {"full_attention", "sliding_attention", "hybrid"}
_LAYER_KINDS = _ATTENTION_KINDS | {"linear_attention", "conv", "mlp", "moe"}


def check_modules(model: PreTrainedModel) -> None:
    """Refuse what the tree path cannot run, or what only shows at lengths beyond the self-check's."""
    if attention_windows(model) and not model._can_set_attn_implementation():
        raise Unsupported("Transformers does not let us replace its attention")
    if other := sorted(set(_layer_kinds(model)) - _LAYER_KINDS):
        raise Unsupported(f"it has layers of the kind {', '.join(other)}")
    if scans_from_zero(model):
        raise Unsupported("Transformers' scan for its recurrent layers cannot start from a state")


def attention_windows(model: PreTrainedModel) -> dict[int, int | None]:
    """Each attention layer's sliding window, by the layer's number."""
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    kinds = enumerate(_layer_kinds(model))
    return {
        n: window if kind == "sliding_attention" else None for n, kind in kinds if kind in _ATTENTION_KINDS
    }


def scans_from_zero(model: PreTrainedModel) -> bool:
    """Tried on one module of each recurrent class, which gets random weights if it has no whole ones."""
    modules = list({type(each): each for each in recurrent_modules(decoder_layers(model))}.values())
    like = model.get_input_embeddings().weight
    sharded = any(isinstance(weight, DTensor) for module in modules for weight in module.parameters())
    if like.is_meta or sharded:
        modules, like = list(map(_with_random_weights, modules)), torch.empty(like.shape[1])
    with torch.autocast(like.device.type, like.dtype, enabled=like.dtype != torch.float32):
        return not all(continues_from_state(module, like) for module in modules)


def _with_random_weights(module: torch.nn.Module) -> torch.nn.Module:
    blank = {
        id(each): torch.nn.Parameter(torch.empty(each.shape, device="meta")) for each in module.parameters()
    }
    module = copy.deepcopy(module, blank).to_empty(device="cpu").float()
    generator = torch.Generator().manual_seed(0)
    for weight in (*module.parameters(), *module.buffers()):
        torch.nn.init.normal_(weight, std=0.1, generator=generator)
    return module


def _layer_kinds(model: PreTrainedModel) -> list[str]:
    config = model.config.get_text_config()
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [usual] * len(decoder_layers(model))
