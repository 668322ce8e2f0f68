"""Takes one sequence's part out of Transformers' cache, and makes a padded batch of such parts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import (
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from etude.engine.kernels.attention.layout import Unsupported

_KNOWN = (DummyLayer, DynamicLayer, LinearAttentionLayer, LinearAttentionAndFullAttentionLayer)


@dataclass(frozen=True)
class CachedSequence:
    """What each layer holds after `length` tokens, by its kind and number."""

    length: int
    layers: list[dict[tuple[str, int], Tensor]]

    @classmethod
    def of(cls, cache: DynamicCache, row: int, length: int) -> "CachedSequence":
        layers = []
        for layer in cache.layers:
            own = {}
            if isinstance(layer, DynamicLayer) and layer.is_initialized:
                own = {
                    ("keys", 0): layer.keys[row, :, -length:],
                    ("values", 0): layer.values[row, :, -length:],
                }
            for n, state in getattr(layer, "conv_states", {}).items():
                own |= {} if state is None else {("conv", n): state[row, :, -layer.conv_kernel_size[n] :]}
            for n, state in getattr(layer, "recurrent_states", {}).items():
                own |= {} if state is None else {("recurrent", n): state[row]}
            layers.append({key: tensor.clone() for key, tensor in own.items()})
        return cls(length, layers)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer.values())


def batch_of(config: PreTrainedConfig, sequences: Sequence[CachedSequence]) -> DynamicCache:
    """Padded on the left. A sliding window keeps all its keys here, and is left to the mask."""
    cache = DynamicCache(config=config)
    cache.layers = [DynamicLayer() if isinstance(x, DynamicSlidingWindowLayer) else x for x in cache.layers]
    if unknown := [layer for layer in cache.layers if type(layer) not in _KNOWN]:
        raise Unsupported(f"its cache has a {type(unknown[0]).__name__}")
    width = max((each.length for each in sequences), default=0)
    for layer, *parts in (
        zip(cache.layers, *(each.layers for each in sequences), strict=True) if width else ()
    ):
        if ("keys", 0) in parts[0]:
            layer.update(*(_padded([part[kind, 0] for part in parts], width) for kind in ("keys", "values")))
        for kind, n in parts[0]:
            if kind == "conv":
                layer.update_conv_state(torch.stack([part[kind, n] for part in parts]), n)
                layer.cumulative_length_linear.fill_(width)
            elif kind == "recurrent":
                layer.update_recurrent_state(torch.stack([part[kind, n] for part in parts]), n)
    return cache


def _padded(rows: list[Tensor], width: int) -> Tensor:
    return torch.stack([pad(row, (0, 0, width - row.shape[1], 0)) for row in rows])
