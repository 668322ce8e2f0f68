"""Divides what a loaded model leaves of its device between the KV cache and the passes of an update."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from etude.engine.device.budget import CPU_BUDGET, MPS_BUDGET, activation_bytes, fitting_budget, layer_bytes
from etude.engine.device.cache_size import (
    HELPER_CACHE_BYTES,
    IDLE_CACHE_BYTES,
    Job,
    gpu_cache_bytes,
    host_cache_bytes,
)
from etude.engine.device.capacity import GIB, free_memory, memory_of
from etude.engine.device.hardware import Hardware
from etude.engine.model.layers import decoder_layers
from etude.engine.model.roles import Roles
from etude.engine.settings import HardwareSettings

# What CUDA takes in each process, outside PyTorch's allocator.
CONTEXT_BYTES = GIB


@dataclass(frozen=True)
class Share:
    """A process may fill a `fraction` of its GPU, and its other models have `kept` bytes yet to take."""

    fraction: float = 1.0
    kept: int = 0

    def room(self, device: torch.device) -> int:
        """The fraction is of all memory, since the other processes may be loading just now."""
        free = free_memory(device)
        if self.fraction < 1:
            held = torch.cuda.memory_reserved(device) + CONTEXT_BYTES
            free = min(free, int(self.fraction * memory_of(device)) - held)
        return free - self.kept


ALONE = Share()


@dataclass(frozen=True)
class MemoryPlan:
    """From the first update on, the optimiser holds `optimiser_bytes`. An update adds `update_bytes`."""

    cache_bytes: int
    pack_tokens: int
    optimiser_bytes: int
    update_bytes: int


def plan_memory(
    model: PreTrainedModel,
    roles: Roles,
    hardware: Hardware,
    settings: HardwareSettings,
    job: Job,
    share: Share,
    frozen: int,
) -> MemoryPlan:
    """`frozen` layers are cached from step to step."""
    device, lasting = hardware.device, frozen / len(decoder_layers(model))
    learns = job in ("both", "learning")
    trainable = sum(w.numel() for own in roles.trained.values() for w in own.values())
    trained = trainable if learns else 0
    room = 0 if device.type == "cpu" else share.room(device)

    def budget_beside(cache: int) -> int:
        if settings.pack_tokens or device.type == "cpu":
            return settings.pack_tokens or CPU_BUDGET
        # Each trained weight has a gradient and two moments.
        free = room - int(lasting * cache) - 12 * trained
        tokens = fitting_budget(model, roles, free, hardware.recompute)
        return min(tokens, MPS_BUDGET) if device.type == "mps" else tokens

    if settings.cache_gb:
        cache = int(settings.cache_gb * GIB)
    elif device.type == "cuda":
        casts = 2 * trainable if job in ("both", "evaluation") else 0
        needed = 8 * trained + casts + layer_bytes(model) * budget_beside(0)
        cache = gpu_cache_bytes(room, needed, job, lasting)
    elif job == "helper":
        cache = HELPER_CACHE_BYTES
    else:
        # Weights that are mapped from their files count as free memory.
        weights = sum(w.nbytes for each in roles.models() for w in each.parameters())
        cache = host_cache_bytes(device, weights + 12 * trained)
    if job == "learning" and not frozen:
        cache = min(cache, IDLE_CACHE_BYTES)
    budget = budget_beside(cache)
    activations = budget * activation_bytes(model, roles.frozen_layers(), hardware.recompute)
    return MemoryPlan(cache, budget, 8 * trained, 4 * trained + activations)
