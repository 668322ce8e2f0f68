"""Attention over a prefix tree: each token attends to its ancestors and itself.

Neighbouring spans form blocks, and each block attends only to the keys on its own paths. Cost therefore
follows the depth of the tree and not the square of its size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from etude.engine.tree import Span

IMPLEMENTATION = "etude_tree"
MAX_BLOCK_QUERIES = 256
# What one more attention call costs, counted in query-key pairs.
CALL_COST_CPU, CALL_COST_ACCELERATOR = 4_000, 200_000
_HARMLESS_OPTIONS = frozenset({"position_ids", "use_cache", "cache_position", "output_attentions"})

# Given a layer's number and its new keys and values, returns all that the spans' paths may point to.
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Unsupported(Exception):
    """The model does something that the tree path does not reproduce."""


class Layout:
    """The shape of one forward pass. `calls` notes each attention call's window and key and value shapes."""

    def __init__(self, spans: Sequence[Span], device: torch.device, store: Store | None = None) -> None:
        self.store = store
        self.calls: list[tuple[int | None, torch.Size, torch.Size]] = []
        self._device = device
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}
        self._blocks = _form_blocks(spans, CALL_COST_CPU if device.type == "cpu" else CALL_COST_ACCELERATOR)
        self._block_keys = [np.unique(np.concatenate([s.path for s in block])) for block in self._blocks]
        self.query_counts = [sum(span.size for span in block) for block in self._blocks]
        self.key_counts = [len(keys) for keys in self._block_keys]
        self.keys = torch.from_numpy(np.concatenate(self._block_keys)).to(device)
        positions = np.concatenate([np.arange(span.start, len(span.path)) for span in spans])
        self.positions = torch.from_numpy(positions).to(device)

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """An additive mask for each block."""
        if (window, dtype) not in self._masks:
            masks = []
            for block, keys, queries in zip(self._blocks, self._block_keys, self.query_counts, strict=True):
                mask = np.full((queries, len(keys)), -np.inf, np.float32)
                row = 0
                for span in block:
                    distance = np.arange(span.start, len(span.path))[:, None] - np.arange(len(span.path))
                    seen = (distance >= 0) & (distance < (window or len(span.path)))
                    mask[row : row + span.size, np.searchsorted(keys, span.path)] = np.where(seen, 0, -np.inf)
                    row += span.size
                masks.append(torch.from_numpy(mask).to(self._device, dtype))
            self._masks[window, dtype] = masks
        return self._masks[window, dtype]


def _form_blocks(spans: Sequence[Span], call_cost: int) -> list[list[Span]]:
    """A span joins the block before it while the block's masked-out pairs cost less than one more call."""
    blocks: list[list[Span]] = []
    queries = keys = wasted = 0
    for whole in spans:
        for start in range(whole.start, len(whole.path), MAX_BLOCK_QUERIES):
            span = Span(whole.path[: start + MAX_BLOCK_QUERIES], start)
            last = blocks[-1][-1].path if blocks else span.path[:0]
            overlap = min(len(last), len(span.path))
            shared = int((last[:overlap] == span.path[:overlap]).sum())
            own = len(span.path) - shared
            # Sharing a block also saves gathering the shared keys again, worth about four pairs each.
            wasted += queries * own + span.size * (keys - shared) - 4 * shared
            if blocks and queries + span.size <= MAX_BLOCK_QUERIES and wasted <= call_cost:
                blocks[-1].append(span)
                queries, keys = queries + span.size, keys + own
            else:
                blocks.append([span])
                queries, keys, wasted = span.size, len(span.path), 0
    return blocks


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    etude_layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Inputs are [1, heads, tokens, width] and the output is [1, tokens, heads, width]."""
    layout = etude_layout
    if layout is None:
        raise Unsupported("its layers do not pass options on to attention")
    extras = sorted(
        k for k, v in options.items() if k not in _HARMLESS_OPTIONS and v is not None and v is not False
    )
    if attention_mask is not None or is_causal is False or extras:
        raise Unsupported(f"its attention uses {', '.join(extras) or 'a mask of its own'}")
    query = query.to(value.dtype)
    key, value = key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)
    layout.calls.append((sliding_window, key.shape[1:], value.shape[1:]))
    if layout.store:
        key, value = layout.store(len(layout.calls) - 1, key, value)
    outputs = [
        _attend(q, k.transpose(0, 1)[None], v.transpose(0, 1)[None], mask, scaling, softcap).transpose(1, 2)
        for q, k, v, mask in zip(
            query.split(layout.query_counts, dim=2),
            key.index_select(0, layout.keys).split(layout.key_counts),
            value.index_select(0, layout.keys).split(layout.key_counts),
            layout.masks(sliding_window, query.dtype),
            strict=True,
        )
    ]
    return torch.cat(outputs, dim=1), None


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, cap: float | None) -> Tensor:
    if cap is None and q.device.type == "cpu":
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    # The fused accelerator kernels that take a mask want a key head for each query head.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if cap is None:
        return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = q @ k.transpose(2, 3) * (scale or q.shape[-1] ** -0.5)
    return ((scores / cap).tanh() * cap + mask).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
