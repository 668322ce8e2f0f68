"""The tokens of one forward pass, and where the keys and values that they attend to are found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from torch import Tensor

from etude.engine.forward.packing import Indices, Span, around_images, shared_length

# The parent of a sequence's first token.
ROOT = -1


@dataclass(frozen=True)
class Spans:
    """Sequences in depth-first order, as arrays with an entry for each.

    Sequence `n` adds the tokens from position `starts[n]` to before `ends[n]`, and has its first `shared[n]`
    in common with the sequence before it. The slot of its token at position `p` is `table[offsets[n] + p]`.
    A KV cache on a GPU keeps a copy of its table there, in 32 bits: `device_table`. A cache also gives its
    `capacity`, which spares a search of the table for its highest slot.
    """

    table: Indices
    offsets: Indices
    starts: Indices
    ends: Indices
    shared: Indices
    device_table: Tensor | None = None
    capacity: int | None = None

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Spans":
        ends = np.array([len(span.path) for span in spans])
        return cls(
            np.concatenate([span.path for span in spans]),
            np.cumsum(ends) - ends,
            np.array([span.start for span in spans]),
            ends,
            np.array([0, *(shared_length(a.path, b.path) for a, b in pairwise(spans))]),
        )

    def __len__(self) -> int:
        return len(self.ends)

    def __iter__(self) -> Iterator[Span]:
        for offset, start, end in zip(self.offsets, self.starts.tolist(), self.ends, strict=True):
            yield Span(self.table[offset : offset + end], start)

    @cached_property
    def sizes(self) -> Indices:
        return self.ends - self.starts

    @cached_property
    def positions(self) -> Indices:
        """Of each token of the pass."""
        return np.arange(self.sizes.sum()) + np.repeat(self.ends - np.cumsum(self.sizes), self.sizes)

    @cached_property
    def places(self) -> Indices:
        """Where in the table each token of the pass stands."""
        return np.repeat(self.offsets, self.sizes) + self.positions

    @property
    def slots(self) -> Indices:
        """Of each token of the pass."""
        return self.table[self.places]

    @property
    def last_slots(self) -> Indices:
        return self.table[self.offsets + self.ends - 1]

    @cached_property
    def parents(self) -> Indices:
        """The slot of the token before the first that each sequence adds."""
        return np.where(self.starts > 0, self.table[self.offsets + self.starts - 1], ROOT)

    def chunks(self, budget: int, ids: Indices | None = None) -> Iterator["Spans"]:
        """Passes of nearly equal size and at most `budget` tokens, without the sequences that add none.

        Given the token in each slot, a pass may be larger, so as to cut no image in two.
        """
        total = int(self.sizes.sum())
        if total <= budget and self.sizes.all():
            yield self
            return
        after = np.cumsum(self.sizes)
        bounds = np.linspace(0, total, -(-total // budget) + 1).round().astype(np.int64)
        for low, high in pairwise(bounds if ids is None else around_images(bounds, ids[self.slots])):
            starts = np.maximum(self.starts, self.ends - (after - low))
            ends = np.minimum(self.ends, self.ends - (after - high))
            kept = np.flatnonzero(starts < ends)
            # Two sequences share the least of what the neighbours between them do.
            shared = np.minimum.reduceat(self.shared[: kept[-1] + 1], np.append(0, kept[:-1] + 1))
            shared[0] = 0
            yield replace(
                self, offsets=self.offsets[kept], starts=starts[kept], ends=ends[kept], shared=shared
            )
