"""The KV cache's counterpart for recurrent layers: their states after some of its tokens.

A state is as large as hundreds of tokens' keys and values, so it is kept only where a sequence forked or
ended. A sequence that forks elsewhere is computed again from the nearest state before the fork.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from torch.nn import Module

from etude.engine.forward.packing import Indices
from etude.engine.forward.recurrent import State, StateTable
from etude.engine.forward.spans import Spans

# In one round a sequence may need its start, a fork and its end.
STATES_PER_SEQUENCE = 3


class StateStore:
    """For the frozen layers, or for those above. It holds `capacity` states, and evicts the least recent."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def __len__(self) -> int:
        return len(self._held)

    def clear(self) -> None:
        self._held: OrderedDict[int, dict[Module, State]] = OrderedDict()
        # Those in the middle of a reply or of a long prompt, which nothing is likely to fork from.
        self._passing: set[int] = set()

    def drop(self, slots: Indices) -> None:
        for slot in slots.tolist():
            self._held.pop(slot, None)
            self._passing.discard(slot)

    def passes(
        self, spans: Spans, chunks: Callable[[Spans], Iterator[Spans]]
    ) -> Iterator[tuple[Spans, StateTable]]:
        """The `chunks` of `spans`, with whatever lies between them and the states that they continue."""
        forks, ends = spans.parents[spans.sizes > 0], spans.last_slots[spans.sizes > 0]
        spans = self._from_states(spans)
        parents = spans.parents[spans.sizes > 0]
        for slot in self._held.keys() & set(parents.tolist()):
            self._held.move_to_end(slot)
        wanted = np.concatenate([forks, parents, ends])
        for chunk in chunks(spans):
            slots = chunk.slots
            kept: dict[int, dict[Module, State]] = {
                slot: {} for slot in np.union1d(slots[np.isin(slots, wanted)], chunk.last_slots).tolist()
            }
            yield chunk, StateTable(self._held, kept, sampling=True)
            self._held.update(kept)
            self._passing.update(
                chunk.last_slots[(chunk.sizes == 1) | ~np.isin(chunk.last_slots, wanted)].tolist()
            )
            self.drop(np.setdiff1d([slot for slot in chunk.parents if slot in self._passing], wanted))
        self.drop(np.setdiff1d([slot for slot in parents if slot in self._passing], ends))
        while len(self._held) > self.capacity:
            self._passing.discard(self._held.popitem(last=False)[0])

    def _from_states(self, spans: Spans) -> Spans:
        starts, computed = spans.starts.copy(), set[int]()
        for n, span in enumerate(spans):
            if span.size:
                start = span.start
                while start and not ((slot := int(span.path[start - 1])) in self._held or slot in computed):
                    start -= 1
                starts[n] = start
                computed.update(span.path[start:].tolist())
        # Attention kernels take a sequence's shared tokens to come before all that it adds.
        return replace(spans, starts=starts, shared=np.minimum(spans.shared, starts))
