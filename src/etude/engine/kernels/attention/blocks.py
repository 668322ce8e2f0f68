"""Neighbouring spans form blocks, and each block attends only to the keys on its own paths.

Cost therefore follows the depth of the tree and not the square of its size.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from etude.engine.forward.packing import Indices, Span, positions_of, shared_length

MAX_QUERIES = 256


class BlockAttention:
    """For any device, for capped scores, and for tokens that attend up to a later position, their `reach`.

    `masks` has an additive mask for each block.

    The `group` query heads that share a key head go in as that many more queries, so keys are not repeated.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        window: int | None,
        cap: float | None,
        group: int,
        like: Tensor,
        reach: Indices | None = None,
    ) -> None:
        self._cap, self._group = cap, group
        call_cost = 2_000 if like.is_cpu else 200_000
        reach = positions_of(spans) if reach is None else reach
        groups = _group(_pieces(spans, reach), call_cost)
        own = np.split(
            reach, np.cumsum([sum(span.size for span, _ in members) for members in groups[:-1]], dtype=int)
        )
        keys, masks = zip(*map(partial(_block, window), groups, own), strict=True)
        self._keys = torch.from_numpy(np.concatenate(keys)).to(like.device)
        self.masks = [torch.from_numpy(mask).to(like).repeat_interleave(group, dim=0) for mask in masks]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        counts = [mask.shape[1] for mask in self.masks]
        keys, values = (x.index_select(0, self._keys).split(counts) for x in (key, value))
        folded = query.unflatten(1, (-1, self._group)).transpose(1, 2).flatten(0, 1)
        queries, outputs = folded.split([len(mask) for mask in self.masks]), []
        for mask, *inputs in zip(self.masks, queries, keys, values, strict=True):
            q, k, v = (x.transpose(0, 1)[None] for x in inputs)
            if self._cap is None and sinks is None:
                output = scaled_dot_product_attention(q, k, v, mask, scale=scale)
            else:
                output = self._weights(q @ k.mT * scale, mask, sinks).to(v.dtype) @ v
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs).unflatten(0, (-1, self._group)).transpose(1, 2).flatten(1, 2)

    def _weights(self, scores: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
        if self._cap is not None:
            scores = (scores / self._cap).tanh() * self._cap
        scores = (scores + mask).float()
        if sinks is None:
            return scores.softmax(-1)
        column = sinks.float().view(-1, self._group).repeat(1, len(mask) // self._group)
        return torch.cat([scores, column[None, :, :, None]], dim=-1).softmax(-1)[..., :-1]


def _block(window: int | None, members: list[tuple[Span, int]], reach: Indices) -> tuple[Indices, np.ndarray]:
    # Keys stand in the order of the spans, so rounding does not depend on where they are stored.
    keys = np.concatenate([span.path[shared:] for span, shared in members])
    mask = np.full((sum(span.size for span, _ in members), len(keys)), -np.inf, np.float32)
    columns, top, left = np.empty(0, np.int64), 0, 0
    for span, shared in members:
        length = len(span.path)
        columns = np.concatenate([columns[:shared], left + np.arange(length - shared)])
        distance = np.arange(span.start, length)[:, None] - np.arange(length)
        seen = (np.arange(length) <= reach[top : top + span.size, None]) & (distance < (window or length))
        mask[top : top + span.size, columns] = np.where(seen, 0, -np.inf)
        top, left = top + span.size, left + length - shared
    return keys, mask


def _pieces(spans: Sequence[Span], reach: Indices) -> Iterator[Span]:
    """Of about `MAX_QUERIES` tokens at most. Each ends with the last key that its tokens attend to."""
    row = 0
    for whole in spans:
        step, start = -(-whole.size // -(-whole.size // MAX_QUERIES)), whole.start
        while start < len(whole.path):
            end = int(reach[row + min(step, len(whole.path) - start) - 1]) + 1
            yield Span(whole.path[:end], start)
            row, start = row + end - start, end


def _group(spans: Iterable[Span], call_cost: int) -> list[list[tuple[Span, int]]]:
    """A span joins the block before it while the block's masked-out pairs cost less than one more call.

    `call_cost` counts query-key pairs. Each span comes with the number of keys that it shares with the one
    before it in its block.
    """
    groups: list[list[tuple[Span, int]]] = []
    queries = keys = wasted = 0
    for span in spans:
        shared = shared_length(groups[-1][-1][0].path, span.path) if groups else 0
        own = len(span.path) - shared
        # Sharing a block also saves gathering the shared keys again, worth about four pairs each.
        wasted += queries * own + span.size * (keys - shared) - 4 * shared
        if groups and queries + span.size <= MAX_QUERIES and wasted <= call_cost:
            groups[-1].append((span, shared))
            queries, keys = queries + span.size, keys + own
        else:
            groups.append([(span, 0)])
            queries, keys, wasted = span.size, len(span.path), 0
    return groups
