"""One sampling pass for several adapters: the model runs once, and each token gets its own role's term.

Roles must not share keys and values, so in the cache a context's first id also holds its role's number.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from etude.engine.device.transfer import to_device
from etude.engine.forward.packing import Indices
from etude.engine.forward.sequence import RunningSequence
from etude.engine.model.layers import decoder_layers, has_experts, recurrent_modules
from etude.engine.model.roles import Adapters

STRIDE = 2**32


def tagged(ids: Sequence[int], number: int) -> RunningSequence:
    sequence = RunningSequence(ids)
    sequence.ids[0] += number * STRIDE
    return sequence


class MultiLora:
    """`names` are the roles in the order of their numbers."""

    def __init__(self, roles: Adapters, names: Sequence[str]) -> None:
        self._roles, self.names = roles, list(names)
        self._layers = [m for model in roles.models() for m in model.modules() if isinstance(m, LoraLayer)]

    @staticmethod
    def suits(roles: Adapters) -> bool:
        """Plain LoRA on the layers alone, whose modules all take the tokens of a pass in one row."""
        layers = decoder_layers(roles.models()[0])
        if recurrent_modules(layers) or has_experts(layers):
            return False
        names = [name for weights in roles.trained.values() for name in weights]
        return all(re.search(r"\.\d+\..*\.lora_[AB]\.", name) for name in names)

    @contextmanager
    def route(self, numbers: Indices, rows: Indices, device: torch.device) -> Iterator[None]:
        """`numbers` has each token's role. The last layer may run on the tokens in `rows` alone."""
        with ExitStack() as stack:
            if numbers.min() == numbers.max():
                stack.enter_context(self._roles.use(self.names[numbers[0]]))
            else:
                places = {len(own): self._places(own, device) for own in (numbers[rows], numbers)}
                stack.enter_context(self._roles.bare())
                for layer in self._layers:
                    stack.enter_context(layer.register_forward_hook(partial(_add_terms, places)))
            yield

    def _places(self, numbers: Indices, device: torch.device) -> dict[str, Tensor]:
        return {self.names[n]: to_device(np.flatnonzero(numbers == n), device) for n in np.unique(numbers)}


def _add_terms(
    places: dict[int, dict[str, Tensor]], layer: LoraLayer, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    for role, rows in places[output.shape[1]].items():
        if role in layer.lora_A:
            down, up = layer.lora_A[role], layer.lora_B[role]
            term = up(down(inputs[0].index_select(1, rows).to(down.weight.dtype))) * layer.scaling[role]
            output = output.index_add(1, rows, term.to(output.dtype))
    return output
