"""Runs a Transformers model's own layers over a tree: the frozen ones, or those above them.

The model's loop, and what it prepares for its layers, stay its own. For the length of a pass its attention
is ours, its fused modules are switched on, and a layer that is skipped or recomputed has another `forward`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from etude.engine.device.hardware import Hardware
from etude.engine.device.transfer import to_device
from etude.engine.kernels.attention.layout import IMPLEMENTATION, Layout
from etude.engine.kernels.fused_modules import Overrides, fuse
from etude.engine.kernels.projection import Casts, Switch
from etude.engine.model.loading import decoder_layers

# A tensor must be on the device already.
TokenIds = Sequence[int] | np.ndarray | Tensor


class _Reached(Exception):
    """Carries the frozen layers' output out of the model's loop."""


class _Parts(NamedTuple):
    layers: list[torch.nn.Module]
    config: PreTrainedConfig
    switch: Switch


class TreeForward:
    """The output of the lowest `frozen` layers is the same for every role.

    `fused` allows the fused modules. `computed` counts the tokens that have passed the layers above.
    """

    def __init__(self, hardware: Hardware, frozen: int, fused: bool) -> None:
        self.frozen, self.fused = frozen, fused
        self.computed = 0
        self._hardware = hardware
        self._models: dict[PreTrainedModel, _Parts] = {}
        self._sampling = False
        self.forget()

    def forget(self) -> None:
        self._weights: Hashable = None
        self._casts: Casts = {}

    @contextmanager
    def sampling(self, weights: Hashable) -> Iterator[None]:
        """`weights` names the role and version. Weights are cast once for all passes under one name."""
        if weights != self._weights:
            self._weights, self._casts = weights, {}
        self._sampling = True
        try:
            yield
        finally:
            self._sampling = False

    @torch.no_grad()
    def frozen_states(self, model: PreTrainedModel, tokens: TokenIds, layout: Layout) -> Tensor:
        def stop(states: Tensor, *args: object, **kwargs: object) -> None:
            raise _Reached(states)

        try:
            self._forward(model, tokens, layout, {self._parts(model).layers[self.frozen]: stop})
        except _Reached as reached:
            return reached.args[0][0]
        raise AssertionError("the model skipped a layer")

    def last_hidden(
        self,
        model: PreTrainedModel,
        tokens: TokenIds,
        layout: Layout,
        frozen_states: Tensor | None,
        rows: Tensor,
    ) -> Tensor:
        """Of the distinct `rows`, given the output of the frozen layers if there are any."""
        parts = self._parts(model)
        layers = parts.layers
        overrides: Overrides = {}
        if frozen_states is not None:
            skipped = frozen_states[None]
            overrides.update(dict.fromkeys(layers[: self.frozen], lambda *args, **kwargs: skipped))
        # Nothing reads the last layer's output for the other tokens.
        if self.fused and len(rows) < len(tokens) and (mlp := getattr(layers[-1], "mlp", None)):
            overrides[mlp] = partial(_only, rows, mlp.forward)
        if self._hardware.recompute and torch.is_grad_enabled():
            inner = dict(overrides)
            for layer in layers[self.frozen :]:
                again = partial(_run, partial(type(layer).forward, layer), parts, inner)
                overrides[layer] = partial(checkpoint, again, use_reentrant=False)
        self.computed += len(tokens)
        return self._forward(model, tokens, layout, overrides).index_select(0, rows)

    def _parts(self, model: PreTrainedModel) -> _Parts:
        if model not in self._models:
            layers = decoder_layers(model)
            switch = fuse(layers) if self.fused else Switch()
            self._models[model] = _Parts(list(layers), model.config.get_text_config(), switch)
        return self._models[model]

    def _forward(
        self, model: PreTrainedModel, tokens: TokenIds, layout: Layout, overrides: Overrides
    ) -> Tensor:
        if not isinstance(tokens, Tensor):
            tokens = to_device(np.array(tokens, np.int64), self._hardware.device)
        casts = self._casts if self._sampling else None
        with _overriding(self._parts(model), overrides, casts), self._hardware.autocast():
            output = model.base_model(
                input_ids=tokens[None],
                position_ids=layout.positions[None],
                use_cache=False,
                etude_layout=layout,
            )
        return output.last_hidden_state.squeeze(0)


def _only(rows: Tensor, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    output = forward(states.index_select(1, rows))
    return output.new_zeros(states.shape).index_copy(1, rows, output)


def _run(
    forward: Callable[..., object], parts: _Parts, overrides: Overrides, *args: object, **kwargs: object
) -> Any:
    """A recomputed layer runs again in the backward pass, when the overrides of its first run are gone."""
    with _overriding(parts, overrides, None):
        return forward(*args, **kwargs)


@contextmanager
def _overriding(parts: _Parts, overrides: Overrides, casts: Casts | None) -> Iterator[None]:
    _, config, switch = parts
    before = [(vars(module), vars(module).get("forward")) for module in overrides]
    stock = config._attn_implementation, switch.on, switch.casts
    try:
        config._attn_implementation, switch.on, switch.casts = IMPLEMENTATION, True, casts
        for module, forward in overrides.items():
            vars(module)["forward"] = forward
        yield
    finally:
        config._attn_implementation, switch.on, switch.casts = stock
        for attributes, own in before:
            attributes.pop("forward", None)
            if own:
                attributes["forward"] = own
