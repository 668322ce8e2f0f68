"""Our attention function as Transformers calls it, and the choice of a kernel for it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AttentionInterface

from etude.engine.device.transfer import to_device
from etude.engine.forward.packing import Indices
from etude.engine.forward.recurrent import StateTable
from etude.engine.forward.spans import Spans
from etude.engine.kernels.attention.blocks import BlockAttention
from etude.engine.kernels.attention.compiled import CompiledAttention
from etude.engine.kernels.attention.flex import MIN_HEAD_WIDTH, FlexAttention
from etude.engine.kernels.attention.paged import MAX_HEAD_WIDTH, PagedAttention
from etude.engine.kernels.cpu import library

IMPLEMENTATION = "etude_tree"
_HARMLESS_OPTIONS = frozenset(
    {
        "position_ids",
        "use_cache",
        "cache_position",
        "output_attentions",
        "output_router_logits",
        "return_dict",
    }
)

# Given a layer's number and its new keys and values, returns all that the spans' paths may point to.
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
# From queries, keys and values, each [tokens, heads, width], and a scale, to outputs shaped like the queries.
Kernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]


@dataclass(frozen=True)
class CacheWriter:
    """The `Store` that writes to these `slots` of a layer's `cached` keys and values."""

    slots: Tensor
    cached: Callable[[int], tuple[Tensor, Tensor]]

    def __call__(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.cached(layer)
        return keys.index_copy_(0, self.slots, key), values.index_copy_(0, self.slots, value)


class Unsupported(Exception):
    """The model does something that the tree runner does not reproduce."""


class Layout:
    """The shape of one forward pass. `windows` notes each layer's sliding window.

    In `shared`, a fused layer may leave what it has prepared for this pass, for the next layers.
    `flex` asks for FlexAttention, which needs paths as `packing.merge` numbers them. `states` is for
    recurrent layers, and `ids` has the token in each slot. For the windows in `reach`, it has the last
    position that each token may attend to, where that is not always its own.
    """

    def __init__(
        self,
        spans: Spans,
        device: torch.device,
        store: Store | None = None,
        flex: bool = False,
        states: StateTable | None = None,
        ids: Indices | None = None,
    ) -> None:
        self.store, self.states, self.ids = store, states or StateTable(), ids
        self.reach: dict[int | None, Indices] = {}
        self.windows: dict[int, int | None] = {}
        self.shared: dict[Hashable, Any] = {}
        self.spans, self._device, self._flex = spans, device, flex
        self._kernels: dict[tuple[int | None, float | None, bool], Callable[..., Tensor]] = {}
        self.positions = to_device(spans.positions, device)

    def kernel(
        self, window: int | None, cap: float | None, query: Tensor, value: Tensor, sinks: Tensor | None = None
    ) -> Kernel:
        """Layers of one kind share a kernel, and with it their masks."""
        if (kind := (window, cap, sinks is not None)) not in self._kernels:
            self._kernels[kind] = self._choose(*kind, query, value)
        kernel = self._kernels[kind]
        return kernel if sinks is None else partial(kernel, sinks=sinks)

    def _choose(
        self, window: int | None, cap: float | None, has_sinks: bool, query: Tensor, value: Tensor
    ) -> Callable[..., Tensor]:
        group, widths = query.shape[1] // value.shape[1], (query.shape[-1], value.shape[-1])
        if window in self.reach:
            return BlockAttention(list(self.spans), window, cap, group, query, self.reach[window])
        if self._flex and not has_sinks:
            if query.is_cuda and min(widths) < MIN_HEAD_WIDTH:
                raise Unsupported(f"FlexAttention takes no heads narrower than {MIN_HEAD_WIDTH}")
            return FlexAttention(list(self.spans), window, cap, self._device)
        if self.spans.device_table is not None and max(widths) <= MAX_HEAD_WIDTH and not has_sinks:
            return PagedAttention(self.spans, window, cap, group, self._device)
        if cap is None and query.shape[-1] == value.shape[-1] and library.takes(query):
            return CompiledAttention(self.spans, window)
        return BlockAttention(list(self.spans), window, cap, group, query)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    etude_layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **options: object,
) -> Tensor:
    """Inputs and the output are [tokens, heads, width]. `s_aux` has the logit of each head's sink."""
    layout = etude_layout
    if layout is None:
        raise Unsupported("its layers do not pass options on to attention")
    extras = sorted(
        k for k, v in options.items() if k not in _HARMLESS_OPTIONS and v is not None and v is not False
    )
    if attention_mask is not None or is_causal is False or extras:
        raise Unsupported(f"its attention uses {', '.join(extras) or 'a mask of its own'}")
    query, key = query.to(value.dtype), key.to(value.dtype)
    layer = cast(int, module.layer_idx)
    layout.windows[layer] = sliding_window
    if layout.store:
        key, value = layout.store(layer, key, value)
    kernel = layout.kernel(sliding_window, softcap, query, value, s_aux)
    return kernel(query, key, value, scaling or query.shape[-1] ** -0.5)


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Inputs are [1, heads, tokens, width] and the output is [1, tokens, heads, width]."""
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attend(module, query, key, value, attention_mask, **options)[None], None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
