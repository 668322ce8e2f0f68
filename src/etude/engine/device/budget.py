"""The token budget of a pass: its first value, and halving it when memory runs out."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from etude.engine.device.capacity import HOST, empty_cache
from etude.engine.forward.runner import ModelRunner
from etude.engine.model.layers import active_experts, decoder_layers, expert_weights
from etude.engine.model.roles import Roles
from etude.utils.errors import RunError

T = TypeVar("T")

MIN_BUDGET, MAX_BUDGET = 32, 32_768
# A CPU gains no speed from more, and may be killed for memory instead of getting an error.
CPU_BUDGET = 1024
# Apple's GPUs share their memory with every other program.
MPS_BUDGET = 4096


def fitting_budget(model: PreTrainedModel, roles: Roles, free_bytes: int, recompute: bool) -> int:
    """The largest power of two whose activations, roughly counted, take half of the free bytes."""
    token_bytes = activation_bytes(model, roles.frozen_layers(), recompute)
    tokens = min(max(free_bytes // (2 * token_bytes), MIN_BUDGET), MAX_BUDGET)
    return 1 << (tokens.bit_length() - 1)


def activation_bytes(model: PreTrainedModel, frozen: int, recompute: bool) -> int:
    """Roughly what one token of a pass keeps for the backward pass."""
    widths = _layer_widths(model)[frozen:]
    hidden = model.config.get_text_config().hidden_size
    return 4 * (max(widths) + hidden * len(widths) if recompute else sum(widths))


def layer_bytes(model: PreTrainedModel) -> int:
    """Roughly what one token takes in a pass without gradients, which holds a layer at a time."""
    return 4 * max(_layer_widths(model))


def _layer_widths(model: PreTrainedModel) -> list[int]:
    """Adapters are left out, since they keep no more than their layers' own inputs."""
    active = active_experts(model)
    return [
        sum(_width(module, active) for name, module in layer.named_modules() if "lora_" not in name)
        for layer in decoder_layers(model)
    ]


def _width(module: torch.nn.Module, active: int) -> int:
    if experts := expert_weights(module):
        return active * sum(sum(weight.shape[1:]) for weight in experts.values())
    if isinstance(module, torch.nn.Linear):
        return module.in_features + module.out_features
    return sum(module.weight.shape) if isinstance(module, Conv1D) else 0


def within_memory(
    runner: ModelRunner, work: Callable[[], T], make_room: Callable[[], bool] = lambda: False
) -> T:
    """Do `work`, and again each time that it runs out of memory: with half the budget, unless `make_room`
    says that it gave some back.
    """
    while True:
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if not make_room():
                _halve_budget(runner, error)
        # Only here, past the handler, has the traceback let go of the failed pass's tensors.
        gc.collect()
        empty_cache(torch.accelerator.current_accelerator(check_available=True) or HOST)


def _halve_budget(runner: ModelRunner, error: RuntimeError) -> None:
    if runner.pack_tokens <= MIN_BUDGET:
        raise RunError(
            f"Out of memory, even with passes of {runner.pack_tokens} tokens. Lower "
            "hardware.cache_gb or model.max_context, or set hardware.recompute=true or "
            "model.quantization=4bit."
        ) from error
    runner.pack_tokens = max(runner.pack_tokens // 2, MIN_BUDGET)


def is_out_of_memory(error: BaseException) -> bool:
    """The allocators of the CPU and of MPS raise a plain RuntimeError."""
    phrases = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(phrase in str(error) for phrase in phrases)
