"""The KV cache's memory: what the model computed for each token, by slot. Each layer owns its part."""

import gc

import torch
from torch import Tensor
from transformers import PreTrainedModel

from etude.engine.device.capacity import GIB, empty_cache
from etude.engine.device.hardware import Hardware
from etude.engine.forward.hf_forward import TreeForward
from etude.engine.forward.packing import merge
from etude.engine.forward.recurrent import StateTable
from etude.engine.forward.sequence import MAX_RUNNING
from etude.engine.forward.spans import Spans
from etude.engine.forward.state_store import STATES_PER_SEQUENCE, StateStore
from etude.engine.kernels.attention.layout import CacheWriter, Layout, Store
from etude.utils.errors import RunError

# The index takes about 30 bytes of host memory for each. A model of 0.5B fills 110 GiB with this many.
MAX_SLOTS = 2**23
MAX_STATES = 2**12


class AttentionCache:
    """One attention layer's keys and values. It starts with no slots, and takes its shapes from a token's."""

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.keys, self.values = _slots(key, 0), _slots(value, 0)
        self.slot_bytes = key.nbytes + value.nbytes

    def allocate(self, capacity: int) -> None:
        self.keys, self.values = _slots(self.keys, capacity), _slots(self.values, capacity)


class KVStore:
    """Within the hardware's `cache_bytes`. A pass over one token gives the shapes.

    `windows` has each layer's sliding window, as that pass saw it. `generation` changes whenever what the
    layers above the frozen ones have written, `last_hidden` included, is lost. Recurrent layers, frozen and
    not, have their `lower_states` and `upper_states`, which suffice for `max_running` sequences at a time.
    """

    def __init__(self, model: PreTrainedModel, hardware: Hardware, forward: TreeForward) -> None:
        self.layers: dict[int, AttentionCache] = {}

        def note(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            self.layers[layer] = AttentionCache(key, value)
            return key, value

        table = StateTable(kept={0: {}}, sampling=True)
        layout = Layout(Spans.of(merge([(0,)]).spans), hardware.device, note, states=table)
        with torch.no_grad():
            frozen_states = forward.frozen_states(model, [0], layout) if forward.frozen else None
            frozen_modules = len(table.kept[0])
            last = forward.last_hidden(model, [0], layout, frozen_states, layout.positions)
        if frozen_states is None:
            frozen_states = last[:, :0]
        self.windows, self.generation = layout.windows, 0
        self._device = hardware.device
        self._upper = [layer for number, layer in self.layers.items() if number >= forward.frozen]
        self._slot_bytes = (
            sum(layer.slot_bytes for layer in self.layers.values()) + last.nbytes + frozen_states.nbytes
        )

        state_bytes = sum(x.nbytes for state in table.kept[0].values() for x in state.values())
        states = _count_states(hardware.cache_bytes, state_bytes)
        self.lower_states = StateStore(states) if frozen_modules else None
        self.upper_states = StateStore(states) if len(table.kept[0]) > frozen_modules else None
        self.max_running = min(states // STATES_PER_SEQUENCE, MAX_RUNNING)
        for_slots = max(hardware.cache_bytes - 2 * states * state_bytes, hardware.cache_bytes // 4)
        self.capacity = min(for_slots // self._slot_bytes, MAX_SLOTS)
        if hardware.device.type != "cpu":
            gc.collect()  # A runner that failed its self-check may still hold most of the device.
        self.frozen_states, self.last_hidden = _slots(frozen_states, self.capacity), _slots(last, 0)
        for number, layer in self.layers.items():
            if number < forward.frozen:
                layer.allocate(self.capacity)
        self._reserved = False
        self.reserve()

    @property
    def tensors(self) -> list[Tensor]:
        keys_and_values = [x for layer in self.layers.values() for x in (layer.keys, layer.values)]
        return [*keys_and_values, self.last_hidden, self.frozen_states]

    def reserve(self) -> None:
        """Call it before a sampling pass. It takes again whatever memory was given back."""
        if self._reserved:
            return
        empty_cache(self._device)
        try:
            self._allocate_upper(self.capacity)
        except torch.OutOfMemoryError as error:
            self._allocate_upper(0)
            raise RunError(
                f"Out of memory for a KV cache of {self.capacity * self._slot_bytes / GIB:.1f} GiB. Stop "
                "what else uses the device, or set hardware.cache_gb lower than that."
            ) from error
        self._reserved = True

    def release(self) -> bool:
        """Give back the memory of the layers above the frozen ones. Says whether it held any."""
        if not self._reserved:
            return False
        self._reserved = False
        self.generation += 1
        if self.upper_states is not None:
            self.upper_states.clear()
        self._allocate_upper(0)
        # Or the optimiser's state would be cut from these blocks, and they could not be had again.
        empty_cache(self._device)
        return True

    def writing_to(self, slots: Tensor) -> Store:
        """Puts a pass's keys and values in `slots`, and gives attention all that are held."""
        return CacheWriter(slots, lambda layer: (self.layers[layer].keys, self.layers[layer].values))

    def _allocate_upper(self, capacity: int) -> None:
        self.last_hidden = _slots(self.last_hidden, capacity)
        for layer in self._upper:
            layer.allocate(capacity)


def _count_states(cache_bytes: int, state_bytes: int) -> int:
    """With those that a round adds before any is evicted, they take up to three quarters of the cache."""
    fitting = 3 * cache_bytes // (8 * state_bytes) if state_bytes else MAX_STATES
    return min(max(fitting, 2 * STATES_PER_SEQUENCE), MAX_STATES)


def _slots(like: Tensor, count: int) -> Tensor:
    """On a CPU the pages of an empty tensor take memory only once they are written."""
    return like.new_empty((count, *like.shape[1:]))
