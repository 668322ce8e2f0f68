"""The KV cache: runs the model on the tokens that it does not hold yet, in passes of a limited size.

What the frozen layers computed holds for all weights, so it outlives updates and steps. The rest is stamped
with the weights that computed it.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import repeat

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from etude.engine.device.hardware import Hardware
from etude.engine.device.transfer import to_device
from etude.engine.forward.hf_forward import TreeForward
from etude.engine.forward.kv_store import KVStore
from etude.engine.forward.packing import Ids, Indices
from etude.engine.forward.prefix_index import CacheFull, PrefixIndex
from etude.engine.forward.recurrent import StateTable
from etude.engine.forward.replay_log import ReplayLog, logged, passes_of, size_of
from etude.engine.forward.sequence import RunningSequence
from etude.engine.forward.slot_table import Growth, SlotTable
from etude.engine.forward.spans import Spans
from etude.engine.forward.state_store import StateStore
from etude.engine.kernels.attention.layout import Layout
from etude.engine.model.multi_lora import STRIDE, MultiLora, tagged
from etude.engine.model.vision import vision_of
from etude.utils.errors import RunError
from etude.utils.sequences import common_prefix


class KVCache:
    """`index` says which token is in which slot of `store`."""

    def __init__(self, model: PreTrainedModel, hardware: Hardware, forward: TreeForward) -> None:
        self._device, self._forward = hardware.device, forward
        self.store = KVStore(model, hardware, forward)
        self.capacity = self.store.capacity
        self._state_stores = [s for s in (self.store.lower_states, self.store.upper_states) if s is not None]
        self.multi_lora: MultiLora | None = None
        self.index = PrefixIndex(self.capacity)
        self._table = SlotTable(self.index, hardware.device if hardware.paged_attention else None)
        # A slot's upper keys and values, and its last hidden state, are valid if they bear the present stamp.
        self._stamp = 1
        self._stamps, self._last_stamps = np.zeros((2, self.capacity), np.int32)
        self.forget()

    def forget(self) -> None:
        self._table.clear()
        for states in self._state_stores:
            states.clear()
        self._weights: Hashable = None
        self._replay_log: ReplayLog = []
        self._logging = True

    def close_replay_log(self) -> None:
        """What is added from now on is not expected to come again."""
        self._logging = False

    def replay_log(self) -> ReplayLog:
        return list(self._replay_log) if self._keeps(self._replay_log) and not self.index.has_evicted else []

    def restore(self, model: PreTrainedModel, replay_log: ReplayLog) -> None:
        if self.replay_log() != replay_log or not replay_log:
            self.forget()
            # It may name a slot or token that is not there.
            with suppress(IndexError), self._all_or_nothing():
                for sequences in passes_of(replay_log if self._keeps(replay_log) else []):
                    self._hold(model, [RunningSequence(ids) for ids in sequences], self.capacity)
        self._table.release_all()
        self.index.truncate(size_of(self._replay_log))
        self._weights, self._logging = None, True

    def last_hidden(
        self, model: PreTrainedModel, sequences: Sequence[RunningSequence], weights: Hashable, budget: int
    ) -> Tensor:
        """The last hidden state of each sequence. Together they must fit."""
        self.store.reserve()
        if (weights, self.store.generation) != self._weights:
            if not self._forward.frozen:
                self.forget()
            self._table.release_all()
            self._weights, self._stamp = (weights, self.store.generation), self._stamp + 1
            if self.store.upper_states is not None:
                self.store.upper_states.clear()
        with self._all_or_nothing():
            growth = self._hold(model, sequences, budget)
            for spans, states in self._passes(
                model, self._stale(growth.appended), budget, self.store.upper_states
            ):
                self._run_upper_layers(model, spans, states)
        return self._read(self.store.last_hidden, growth.appended.last_slots[growth.order])

    def frozen_states(
        self, model: PreTrainedModel, sequences: Sequence[Ids], starts: Sequence[int], budget: int
    ) -> Tensor:
        """The frozen layers' output for sequences, each from its start on, end to end."""
        parts, firsts = [], iter(starts)
        with self._all_or_nothing():
            for batch in self._fitting([self._as_sampled(ids) for ids in sequences]):
                growth = self._hold(model, batch, budget)
                table, order = growth.added.table, growth.order
                rows = zip(growth.added.offsets[order], growth.added.ends[order], firsts, strict=False)
                slots = np.concatenate([table[offset + first : offset + end] for offset, end, first in rows])
                parts.append(self._read(self.store.frozen_states, slots))
        return torch.cat(parts)

    def _as_sampled(self, ids: Ids) -> RunningSequence:
        """Under the role that holds most of it, since that output is the same for all."""
        if not self.multi_lora:
            return RunningSequence(ids)
        forms = [tagged(ids, number) for number in range(len(self.multi_lora.names))]
        return max(forms, key=lambda form: self.index.held(form.ids))

    def _fitting(self, sequences: list[RunningSequence]) -> Iterator[list[RunningSequence]]:
        """In order, as many at a time as the cache surely holds."""
        batch, size = sequences[:1], len(sequences[0].ids)
        for sequence in sequences[1:]:
            size += len(sequence.ids) - common_prefix(batch[-1].ids, sequence.ids)
            if size > self.capacity or len(batch) == self.store.max_running:
                yield batch
                batch, size = [], len(sequence.ids)
            batch.append(sequence)
        yield batch

    def _keeps(self, replay_log: ReplayLog) -> bool:
        """Half of the slots are left for the step to come. Recurrent states are not in the log."""
        return (
            self._forward.frozen > 0
            and self.store.lower_states is None
            and 2 * size_of(replay_log) <= self.capacity
        )

    def _hold(self, model: PreTrainedModel, sequences: Sequence[RunningSequence], budget: int) -> Growth:
        """Give the sequences their slots, and new slots what the frozen layers compute."""
        try:
            growth = self._table.hold(sequences)
        except CacheFull:
            raise RunError(
                f"A context of {max(len(each.ids) for each in sequences)} tokens does not fit the prefix "
                f"cache, which holds {self.capacity}. Raise hardware.cache_gb or lower model.max_context."
            ) from None
        slots = growth.added.slots
        self._stamps[slots] = self._last_stamps[slots] = 0
        for store in self._state_stores:
            store.drop(slots)
        if not self._forward.frozen:
            return growth
        for spans, states in self._passes(model, growth.added, budget, self.store.lower_states):
            tokens, layout, written = self._pass(spans, states)
            self.store.frozen_states.index_copy_(
                0, written, self._forward.frozen_states(model, tokens, layout)
            )
            if tokens.min() < 0:  # A checkpoint does not bring images back.
                self.close_replay_log()
            if self._logging and not self.index.has_evicted:
                self._replay_log.append(logged(spans, self._table.ids))
        return growth

    def _passes(
        self, model: PreTrainedModel, spans: Spans, budget: int, states: StateStore | None
    ) -> Iterator[tuple[Spans, StateTable | None]]:
        vision = vision_of(model)
        ids = self._table.ids if vision and vision.attends_both_ways else None
        chunks = partial(Spans.chunks, budget=budget, ids=ids)
        return zip(chunks(spans), repeat(None)) if states is None else states.passes(spans, chunks)

    def _stale(self, appended: Spans) -> Spans:
        """What the present weights have not computed. On any path that is a suffix."""
        valid = np.append(0, np.cumsum(self._stamps[appended.slots] == self._stamp))
        after = np.cumsum(appended.sizes)
        starts = appended.starts + valid[after] - valid[after - appended.sizes]
        has_state = self._last_stamps[appended.last_slots] == self._stamp
        starts = np.minimum(starts, np.where(has_state, appended.ends, appended.ends - 1))
        return replace(appended, starts=np.maximum(starts, appended.shared))

    def _run_upper_layers(self, model: PreTrainedModel, spans: Spans, states: StateTable | None) -> None:
        tokens, layout, written = self._pass(spans, states)
        frozen_states = self.store.frozen_states.index_select(0, written) if self._forward.frozen else None
        ends = np.cumsum(spans.sizes) - 1
        rows = to_device(ends, self._device)
        with self._as_their_roles(spans, ends):
            last_hidden = self._forward.last_hidden(model, tokens, layout, frozen_states, rows)
        self.store.last_hidden.index_copy_(0, written.index_select(0, rows), last_hidden)
        self._stamps[spans.slots] = self._last_stamps[spans.last_slots] = self._stamp

    def _as_their_roles(self, spans: Spans, ends: Indices) -> AbstractContextManager[None]:
        if not self.multi_lora:
            return nullcontext()
        return self.multi_lora.route(np.repeat(self._role_numbers(spans), spans.sizes), ends, self._device)

    def _role_numbers(self, spans: Spans) -> Indices:
        return self._table.ids[spans.table[spans.offsets]] // STRIDE

    def _pass(self, spans: Spans, states: StateTable | None) -> tuple[Indices, Layout, Tensor]:
        """The tokens of the spans, a layout that writes their keys and values, and the slots written."""
        slots = spans.slots
        tokens, written = self._table.ids[slots], to_device(slots, self._device)
        if self.multi_lora:
            tokens[spans.positions == 0] %= STRIDE
        store = self.store.writing_to(written)
        return tokens, Layout(spans, self._device, store, states=states, ids=self._table.ids), written

    def _read(self, states: Tensor, slots: Indices) -> Tensor:
        return states.index_select(0, to_device(slots, self._device))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Slots are handed out before they are filled, so a pass that fails leaves some that hold nothing."""
        try:
            yield
        except BaseException:
            self.forget()
            raise
