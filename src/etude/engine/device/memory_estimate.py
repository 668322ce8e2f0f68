"""The memory that a model would take on a device, worked out from its configuration alone."""

from collections.abc import Sequence

import torch

from etude.core.update import Role
from etude.engine.device.budget import CPU_BUDGET, activation_bytes, layer_bytes
from etude.engine.device.cache_size import IDLE_CACHE_BYTES, Job, gpu_cache_bytes
from etude.engine.device.capacity import GIB, require_room
from etude.engine.device.hardware import choose_device, has_bf16
from etude.engine.logprobs.distribution import CHUNK_ROWS
from etude.engine.model.layers import decoder_layers, expert_weights
from etude.engine.model.loading import count_parameters, empty_model, load_config
from etude.engine.model.roles import Adapters
from etude.engine.settings import HardwareSettings, ModelSettings

# What is assumed where the recipe leaves it to a device that may not be here.
GPU_BYTES, GPU_BUDGET, LONGEST_TURN = 80 * 2**30, 8192, 2048
NF4_BYTES = 0.5625
Parts = dict[str, int]


class MemoryEstimate:
    """Bytes by part. Value heads, and what PyTorch and its allocator keep for themselves, are left out.

    Only on a GPU may `hardware.cache_gb` be unset. Caches then take what is left of `GPU_BYTES`.
    """

    def __init__(self, settings: ModelSettings, hardware: HardwareSettings) -> None:
        self._settings, self._hardware = settings, hardware
        self.on_gpu = hardware.device.startswith("cuda") or choose_device(hardware.device).type == "cuda"
        usual = self.on_gpu or has_bf16(choose_device(hardware.device))
        self._width = 2 if hardware.precision == "bf16" or (hardware.precision == "auto" and usual) else 4
        self.pack_tokens = hardware.pack_tokens or (GPU_BUDGET if self.on_gpu else CPU_BUDGET)
        self.longest_turn = settings.max_context or LONGEST_TURN
        with torch.device("meta"):
            self._model = empty_model(load_config(settings), settings)
            self.parameters, self._layer = _count(self._model), _count(decoder_layers(self._model)[0])
            self._in_layers = _count(decoder_layers(self._model))
            experts = (w for module in self._model.modules() for w in expert_weights(module).values())
            self._in_experts = sum(weight.numel() for weight in experts)
            self._full, self._frozen, self._adapter = settings.train == "full", 0, 0
            if not self._full:
                # A starting adapter is taken to have the recipe's rank and layers.
                roles = Adapters(self._model, settings.model_copy(update={"adapter": None}), [Role("actor")])
                self._frozen, self._adapter = roles.frozen_layers(), _count(self._model) - self.parameters

    def learner(self, roles: Sequence[Role], ranks: int, samples: bool) -> Parts:
        """In an update. `ranks` share the weights. With `samples`, the same weights play episodes too."""
        trained = sum(role.trained and role.has_body for role in roles)
        frozen = 0 if ranks > 1 else self._frozen
        per_token = activation_bytes(self._model, frozen, self._hardware.recompute)
        vocabulary = self._model.config.get_text_config().vocab_size
        whole = self.weights(roles, 4, self._width if ranks > 1 else 4)
        adapters = 4 * self._adapter * trained
        parts = {
            "weights": (whole - adapters) // ranks + adapters,
            # One role has a gradient at a time, and each has two moments.
            "optimiser": (4 + 8 * trained) * (self.parameters // ranks if self._full else self._adapter),
            "activations": per_token * (self.pack_tokens + self.longest_turn) + 12 * CHUNK_ROWS * vocabulary,
        }
        named = [role.model for role in roles if role.model and not role.is_served]
        if teachers := [ModelSettings.parse({"name": name}, "method") for name in named]:
            parts["weights"] += self._width * sum(count_parameters(load_config(t), t) for t in teachers)
        cache = self.cache_beside(parts, "both" if samples else "learning", frozen)
        if self.on_gpu:
            parts["cache"] = int(cache * frozen / len(decoder_layers(self._model)))
        else:
            idle = min(cache, IDLE_CACHE_BYTES)
            parts["cache"] = (cache if samples or frozen else idle) + len(teachers) * idle
        if ranks > 1:
            # The embeddings and the head, a layer at work and the next one, each with its gradient.
            gathered = self.parameters - self._in_layers + 2 * self._layer
            parts["gathered"] = gathered * (2 * self._width + 4 if self._full else self._width)
        elif self._full and self._width == 2:
            parts["activations"] += 2 * self.parameters  # Autocast's copies.
        return parts

    def cache_beside(self, parts: Parts, job: Job, frozen: int | None = None) -> int:
        """The size of the KV cache on a device that also holds `parts`."""
        if self._hardware.cache_gb:
            return int(self._hardware.cache_gb * GIB)
        lasting = (self._frozen if frozen is None else frozen) / len(decoder_layers(self._model))
        held = parts["weights"] + parts.get("sampler", 0)
        needed = parts.get("optimiser", 0) + layer_bytes(self._model) * self.pack_tokens
        if self._hardware.staleness:
            needed += parts.get("activations", 0) + parts.get("gathered", 0)
        return gpu_cache_bytes(GPU_BYTES - held, needed, job, lasting)

    def sampler(self, roles: Sequence[Role]) -> int:
        """The weights of a replica."""
        return self.weights(roles, self._width, self._width)

    def weights(self, roles: Sequence[Role], trained_width: int, untrained_width: int) -> int:
        """The widths are the sizes of a weight in full fine-tuning."""
        trained = sum(role.trained and role.has_body for role in roles)
        if self._full:
            untrained = any(role.has_body and not role.trained for role in roles)
            return self.parameters * (trained_width * trained + untrained_width * untrained)
        # bitsandbytes rounds linear layers only, and so no routed experts.
        rounded = self._in_layers - self._in_experts if self._settings.quantization else 0
        return int(
            rounded * NF4_BYTES + (self.parameters - rounded) * self._width + 4 * self._adapter * trained
        )


def require_room_to_train(settings: ModelSettings, hardware: HardwareSettings, learners: int) -> None:
    """In full fine-tuning each weight has a gradient and two moments, and all four are fp32."""
    if settings.train == "full":
        require_room(
            f"Full fine-tuning of {settings.name}",
            16 * count_parameters(load_config(settings), settings) / (learners if hardware.shard else 1),
            choose_device(hardware.device),
            "Set model.train=lora, or spread it over more hardware.learners with hardware.shard=true.",
        )


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
