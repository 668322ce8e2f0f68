"""Runs a Transformers model's own layers over a tree: the frozen ones, or those above them.

The model's loop, and what it prepares for its layers, stay its own. For the length of a pass its attention
is ours, its fused modules are switched on, and a module that is recurrent, skipped or recomputed has another
`forward`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from etude.engine.device.hardware import Hardware
from etude.engine.forward.model_inputs import tree_inputs
from etude.engine.forward.recurrent import Recurrence
from etude.engine.kernels.attention.layout import IMPLEMENTATION, Layout
from etude.engine.kernels.fused_modules import Overrides, fuse
from etude.engine.kernels.projection import Casts, Switch
from etude.engine.model.layers import decoder_layers, has_experts, recurrent_modules

TokenIds = Sequence[int] | np.ndarray
# Where a layer of Gemma 4 leaves the keys and values that later layers reuse.
_SHARED = "shared_kv_states"


class _Reached(Exception):
    """Carries the frozen layers' output out of the model's loop."""


@dataclass
class _Parts:
    """The frozen layers' pass finds out the rest: how many `outputs` a layer has if they are a tuple, and a
    token's worth of each of the keys and values that they leave `shared`.
    """

    layers: list[torch.nn.Module]
    config: PreTrainedConfig
    switch: Switch
    recurrent: list[torch.nn.Module]
    narrowed: torch.nn.Module | None
    outputs: int | None = None
    shared: dict[str, list[Tensor]] = field(default_factory=dict)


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
        """A token's row has their output, then the keys and values that they share with later layers."""
        parts = self._parts(model)

        def note(layer: torch.nn.Module, inputs: object, output: object) -> None:
            parts.outputs = len(output) if isinstance(output, tuple) else None

        def stop(states: Tensor, *args: object, **kwargs: Any) -> None:
            shared = kwargs.get(_SHARED) or {}
            parts.shared = {kind: [x[0, :, 0].clone() for x in pair] for kind, pair in shared.items()}
            rows = [x[0].transpose(0, 1).flatten(1) for pair in shared.values() for x in pair]
            raise _Reached(torch.cat([states[0], *rows], dim=1) if rows else states[0])

        overrides = _recurrent(parts, layout) | {parts.layers[self.frozen]: stop}
        try:
            with parts.layers[0].register_forward_hook(note):
                self._forward(model, tokens, layout, overrides)
        except _Reached as reached:
            return reached.args[0]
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
        overrides = _recurrent(parts, layout)
        # Nothing reads the last layer's output for the other tokens.
        if self.fused and len(rows) < len(tokens) and parts.narrowed:
            overrides[parts.narrowed] = partial(_only, rows, parts.narrowed.forward)
        if self._hardware.recompute and torch.is_grad_enabled():
            inner = dict(overrides)
            for layer in layers[self.frozen :]:
                again = partial(_run, partial(type(layer).forward, layer), parts, inner)
                overrides[layer] = partial(checkpoint, again, use_reentrant=False)
        if frozen_states is not None:
            first = layers[self.frozen]
            overrides[first] = partial(_resume, parts, frozen_states, overrides.get(first, first.forward))
            overrides.update(dict.fromkeys(layers[: self.frozen], partial(_skip, parts.outputs)))
        self.computed += len(tokens)
        return self._forward(model, tokens, layout, overrides).index_select(0, rows)

    def _parts(self, model: PreTrainedModel) -> _Parts:
        if model not in self._models:
            layers = decoder_layers(model)
            switch = fuse(layers) if self.fused else Switch()
            mlp = getattr(layers[-1], "mlp", None)
            narrowed = mlp if mlp and not has_experts(mlp) else None
            config = model.config.get_text_config()
            self._models[model] = _Parts(list(layers), config, switch, recurrent_modules(layers), narrowed)
        return self._models[model]

    def _forward(
        self, model: PreTrainedModel, tokens: TokenIds, layout: Layout, overrides: Overrides
    ) -> Tensor:
        casts = self._casts if self._sampling else None
        with _overriding(self._parts(model), overrides, casts), self._hardware.autocast():
            inputs = tree_inputs(model, np.asarray(tokens, np.int64), layout)
            output = model.base_model(**inputs, use_cache=False, etude_layout=layout)
        return output.last_hidden_state.squeeze(0)


def _recurrent(parts: _Parts, layout: Layout) -> Overrides:
    if not parts.recurrent:
        return {}
    recurrence = Recurrence(layout.spans, layout.states)
    return {module: partial(recurrence.run, module) for module in parts.recurrent}


def _skip(outputs: int | None, states: Tensor, *args: object, **kwargs: object) -> object:
    return states if outputs is None else (states, *[None] * (outputs - 1))


def _resume(
    parts: _Parts,
    frozen_states: Tensor,
    forward: Callable[..., object],
    skipped: Tensor,
    *args: object,
    **kwargs: Any,
) -> object:
    """The first layer above the frozen ones, on what they computed."""
    if parts.shared:
        widths = [like.numel() for pair in parts.shared.values() for like in pair]
        frozen_states, *rows = frozen_states.split([skipped.shape[-1], *widths], dim=1)
        for kind, pair in parts.shared.items():
            own = (rows.pop(0).to(like).unflatten(1, like.shape) for like in pair)
            kwargs[_SHARED][kind] = tuple(x.transpose(0, 1)[None] for x in own)
    return forward(frozen_states.contiguous()[None], *args, **kwargs)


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
    config, switch = parts.config, parts.switch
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
