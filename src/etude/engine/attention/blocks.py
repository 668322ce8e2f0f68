"""Neighbouring spans form blocks, and each block attends only to the keys on its own paths.

Cost therefore follows the depth of the tree and not the square of its size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from etude.engine.tree import Indices, Span


@dataclass(frozen=True)
class Block:
    """The `rows` of the queries, the places of the keys that they need, and an additive mask between them."""

    rows: slice
    keys: Tensor
    mask: Tensor | None


class BlockAttention:
    """For any device, and for capped scores."""

    def __init__(
        self,
        spans: Sequence[Span],
        window: int | None,
        cap: float | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._cap = cap
        self.blocks = form_blocks(spans, window, 256, 200_000, device, dtype)
        self._keys = torch.cat([block.keys for block in self.blocks])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        counts = [len(block.keys) for block in self.blocks]
        # The fused kernels that take a mask want a key head for each query head.
        keys, values = (
            x.repeat_interleave(query.shape[1] // x.shape[1], dim=1).index_select(0, self._keys).split(counts)
            for x in (key, value)
        )
        queries = query.split([block.rows.stop - block.rows.start for block in self.blocks])
        outputs = []
        for block, *inputs in zip(self.blocks, queries, keys, values, strict=True):
            q, k, v = (x.transpose(0, 1)[None] for x in inputs)
            if self._cap is None:
                output = scaled_dot_product_attention(q, k, v, block.mask, scale=scale)
            else:
                scores = (q @ k.mT * (scale / self._cap)).tanh() * self._cap + block.mask
                output = scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


def form_blocks(
    spans: Sequence[Span],
    window: int | None,
    max_queries: int,
    call_cost: int,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Block]:
    """`call_cost` is what one more call costs, counted in query-key pairs."""
    blocks, row = [], 0
    for members in _group(spans, max_queries, call_cost):
        # Keys stand in the order of the spans, so rounding does not depend on where they are stored.
        keys = np.concatenate([span.path[shared:] for span, shared in members])
        mask = np.full((sum(span.size for span, _ in members), len(keys)), -np.inf, np.float32)
        columns, top, left = np.empty(0, np.int64), 0, 0
        for span, shared in members:
            length = len(span.path)
            columns = np.concatenate([columns[:shared], left + np.arange(length - shared)])
            distance = np.arange(span.start, length)[:, None] - np.arange(length)
            seen = (distance >= 0) & (distance < (window or length))
            mask[top : top + span.size, columns] = np.where(seen, 0, -np.inf)
            top, left = top + span.size, left + length - shared
        rows = slice(row, row := row + top)
        blocks.append(
            Block(rows, torch.from_numpy(keys).to(device), torch.from_numpy(mask).to(device, dtype))
        )
    return blocks


def shared_length(a: Indices, b: Indices) -> int:
    """Paths in a tree never meet again once they have parted."""
    overlap = min(len(a), len(b))
    return int(np.count_nonzero(a[:overlap] == b[:overlap]))


def _group(spans: Sequence[Span], max_queries: int, call_cost: int) -> list[list[tuple[Span, int]]]:
    """A span joins the block before it while the block's masked-out pairs cost less than one more call.

    Each comes with the number of keys that it shares with the one before it in its block.
    """
    groups: list[list[tuple[Span, int]]] = []
    queries = keys = wasted = 0
    for whole in spans:
        step = -(-whole.size // -(-whole.size // max_queries))
        for start in range(whole.start, len(whole.path), step):
            span = Span(whole.path[: start + step], start)
            shared = shared_length(groups[-1][-1][0].path, span.path) if groups else 0
            own = len(span.path) - shared
            # Sharing a block also saves gathering the shared keys again, worth about four pairs each.
            wasted += queries * own + span.size * (keys - shared) - 4 * shared
            if groups and queries + span.size <= max_queries and wasted <= call_cost:
                groups[-1].append((span, shared))
                queries, keys = queries + span.size, keys + own
            else:
                groups.append([(span, 0)])
                queries, keys, wasted = span.size, len(span.path), 0
    return groups
