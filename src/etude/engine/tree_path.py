"""The fast path: each distinct token is computed once, for sampling and for training."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.errors import RunError
from etude.engine.attention import Layout
from etude.engine.hardware import Hardware
from etude.engine.head import output_logits
from etude.engine.prefix_index import PrefixIndex
from etude.engine.stack import Stack
from etude.engine.tree import Ids, Indices, Span, Tree, cut, merge

MAX_SLOTS = 2**20


class TreePath:
    """For each sampled token the cache holds its keys and values, its final state and its trunk.

    Sampling with other weights empties the cache. An update does not, because it reads only trunks.
    """

    name = "tree"

    def __init__(self, model: Any, hardware: Hardware, pack_tokens: int, frozen_layers: int) -> None:
        self.computed = 0
        self.stack = Stack(frozen_layers)
        self._hardware = hardware
        self._pack_tokens = pack_tokens
        self._weights: Hashable = None

        layout = Layout(merge([(0,)]).spans, hardware.device)
        with torch.no_grad(), hardware.autocast():
            final, trunk = self.stack.run(model, [0], layout)
        self.windows = [window for window, _, _ in layout.calls]
        kinds = [(shape, hardware.dtype) for _, *shapes in layout.calls for shape in shapes]
        kinds += [(final.shape[1:], final.dtype), (trunk.shape[1:], trunk.dtype)]
        slot_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds)
        self.capacity = min(hardware.cache_bytes // slot_bytes, MAX_SLOTS)
        self._index = PrefixIndex(self.capacity)
        # On a CPU the pages of an empty tensor take memory only once they are written.
        *self._keys_and_values, self._finals, self._trunks = [
            torch.empty((self.capacity, *shape), dtype=dtype, device=hardware.device)
            for shape, dtype in kinds
        ]

    def forget(self) -> None:
        self._index.clear()

    def packs(self, sequences: Sequence[Ids]) -> list[list[int]]:
        return cut(sequences, self._pack_tokens)

    def states(self, model: Any, sequences: Sequence[Ids], positions: Sequence[Sequence[int]]) -> Tensor:
        tree = merge(sequences)
        layout = Layout(tree.spans, self._hardware.device)
        trunk = self._cached_trunk(sequences, tree)
        with self._hardware.autocast():
            if trunk is None:
                final, _ = self.stack.run(model, tree.tokens, layout)
            else:
                final = self.stack.run_from(model, tree.tokens, layout, trunk)
        self.computed += len(tree.tokens)
        rows = [path[list(wanted)] for path, wanted in zip(tree.paths, positions, strict=True)]
        return final.index_select(0, self._tensor(np.concatenate(rows)))

    def extend(self, model: Any, contexts: Sequence[Ids], weights: Hashable, growing: bool) -> Tensor:
        if weights != self._weights:
            self.forget()
            self._weights = weights
        self._index.new_round()
        waiting = sorted(set(contexts), reverse=True)
        row = {context: n for n, context in enumerate(reversed(waiting))}
        states = []
        while waiting:
            states.append(self._extend_pack(model, waiting))
            self._index.release()
        return torch.cat(states).index_select(0, self._tensor(np.array([row[c] for c in contexts])))

    def logits(self, model: Any, states: Tensor, columns: Tensor | None) -> Tensor:
        return output_logits(model, states, columns, self._hardware)

    def _extend_pack(self, model: Any, waiting: list[Ids]) -> Tensor:
        """Take contexts off the end of `waiting` while they fit, and return their states."""
        tokens: list[int] = []
        spans: list[Span] = []
        ends: list[int] = []
        while waiting and len(tokens) < self._pack_tokens:
            held = self._index.match(waiting[-1])
            if not self._index.make_room(len(waiting[-1]) - len(held)):
                if ends:
                    break
                raise RunError(
                    f"A context of {len(waiting[-1])} tokens does not fit the prefix cache, which holds "
                    f"{self.capacity}. Raise hardware.cache_gb or lower model.max_context."
                )
            context = waiting.pop()
            path = self._index.insert(context, held)
            ends.append(path[-1])
            if len(held) < len(context):
                tokens += context[len(held) :]
                spans.append(Span(path, len(held)))
        if spans:
            self._fill(model, tokens, spans)
        return self._finals.index_select(0, self._tensor(np.array(ends)))

    def _fill(self, model: Any, tokens: list[int], spans: list[Span]) -> None:
        slots = self._tensor(np.concatenate([span.path[span.start :] for span in spans]))

        def store(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = self._keys_and_values[2 * layer : 2 * layer + 2]
            return keys.index_copy_(0, slots, key.to(keys)), values.index_copy_(0, slots, value.to(values))

        with self._hardware.autocast():
            final, trunk = self.stack.run(model, tokens, Layout(spans, self._hardware.device, store))
        self._finals.index_copy_(0, slots, final)
        if self.stack.frozen:
            self._trunks.index_copy_(0, slots, trunk)
        self.computed += len(tokens)

    def _cached_trunk(self, sequences: Sequence[Ids], tree: Tree) -> Tensor | None:
        """The trunk of every token in the tree, if sampling left them all behind."""
        if not self.stack.frozen:
            return None
        slots = np.empty(len(tree.tokens), np.int64)
        for sequence, path in dict(zip(sequences, tree.paths, strict=True)).items():
            held = self._index.match(sequence)
            if len(held) < len(sequence):
                return None
            slots[path] = held
        return self._trunks.index_select(0, self._tensor(slots))

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self._hardware.device)
