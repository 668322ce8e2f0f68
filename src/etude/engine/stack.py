"""Runs a Transformers model's own layers over a tree, whole or from a middle layer on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from etude.engine.attention import IMPLEMENTATION, Layout
from etude.engine.loading import decoder_layers


class Stack:
    """The output of the lowest `frozen` layers is called the trunk. It is the same for every role."""

    def __init__(self, frozen: int) -> None:
        self.frozen = frozen
        self._layers: dict[int, torch.nn.ModuleList] = {}

    def run(self, model: Any, tokens: Sequence[int], layout: Layout) -> tuple[Tensor, Tensor]:
        """The final hidden state and the trunk of each token."""
        seen: list[Tensor] = []
        first_live = self._layers_of(model)[self.frozen]
        with first_live.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            return _forward(model, tokens, layout), seen[0][0]

    def run_from(self, model: Any, tokens: Sequence[int], layout: Layout, trunk: Tensor) -> Tensor:
        """The final hidden states, without computing the frozen layers again."""
        with _returning(self._layers_of(model)[: self.frozen], trunk[None]):
            return _forward(model, tokens, layout)

    def _layers_of(self, model: Any) -> torch.nn.ModuleList:
        if id(model) not in self._layers:
            self._layers[id(model)] = decoder_layers(model)
        return self._layers[id(model)]


def _forward(model: Any, tokens: Sequence[int], layout: Layout) -> Tensor:
    config = model.config.get_text_config()
    stock, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
    try:
        output = model.base_model(
            input_ids=torch.tensor([tokens], device=layout.positions.device),
            position_ids=layout.positions[None],
            use_cache=False,
            etude_layout=layout,
        )
    finally:
        config._attn_implementation = stock
    return output.last_hidden_state[0]


@contextmanager
def _returning(layers: Any, output: Tensor) -> Iterator[None]:
    """Make `layers` return `output` at once. The model's loop, and what it prepares for it, stay its own."""
    for layer in layers:
        layer.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
