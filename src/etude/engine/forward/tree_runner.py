"""The fast runner: each distinct token is computed once, for sampling and for training."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from etude.engine.device.hardware import Hardware
from etude.engine.device.transfer import to_device
from etude.engine.forward.chunking import Chunking, spans_between
from etude.engine.forward.hf_forward import TreeForward
from etude.engine.forward.kv_cache import KVCache
from etude.engine.forward.packing import (
    MIN_PREFIX,
    Ids,
    Indices,
    Span,
    Tree,
    around_images,
    merge,
    split_into_packs,
)
from etude.engine.forward.recurrent import StateTable
from etude.engine.forward.runner import Packs, Positions, ReplayLog
from etude.engine.forward.segments import Segments
from etude.engine.forward.sequence import RunningSequence
from etude.engine.forward.spans import Spans
from etude.engine.kernels.attention.layout import Layout, Store
from etude.engine.logprobs.chunked import Columns
from etude.engine.logprobs.lm_head import output_logits
from etude.engine.model.vision import vision_of
from etude.utils.sequences import common_prefix


class TreeRunner:
    """With `flex`, the passes of an update use FlexAttention."""

    name = "tree"

    def __init__(
        self, model: PreTrainedModel, hardware: Hardware, pack_tokens: int, forward: TreeForward, flex: bool
    ) -> None:
        self.pack_tokens = pack_tokens
        self.forward, self.flex = forward, flex
        self.cache = KVCache(model, hardware, forward)
        self.chunking = Chunking.of(model, hardware, forward.frozen)
        self._hardware = hardware

    @property
    def capacity(self) -> int:
        return self.cache.capacity

    @property
    def max_running(self) -> int:
        return self.cache.store.max_running

    @property
    def computed(self) -> int:
        return self.forward.computed

    def replay_log(self) -> ReplayLog:
        return self.cache.replay_log()

    def restore(self, model: PreTrainedModel, replay_log: ReplayLog) -> None:
        self.forward.forget()
        self.cache.restore(model, replay_log)

    def forget(self) -> None:
        self.forward.forget()
        self.cache.forget()

    def packs(self, sequences: Sequence[Ids]) -> list[list[int]]:
        return [pack.members for pack in split_into_packs(sequences, self.pack_tokens)]

    def states(self, model: PreTrainedModel, sequences: Sequence[Ids], positions: Positions) -> Packs:
        segments, opened = Segments(), list[Ids]()
        read = np.unique(np.fromiter(chain.from_iterable(positions), np.int64))
        for pack in split_into_packs(sequences, self.pack_tokens):
            members = [sequences[i] for i in pack.members]
            prefixes = [members[0][:end] for end in pack.prefix_ends]
            shared = common_prefix(opened, prefixes)
            segments.close_to(len(prefixes[shared - 1]) if shared else 0)
            for prefix in prefixes[shared:]:
                self._run(model, merge([prefix], segments.length), read, segments, continued=True)
            opened = prefixes
            yield pack.members, self._pack(model, members, [positions[i] for i in pack.members], segments)
        segments.close_to(0)

    hidden = states

    def extend(
        self, model: PreTrainedModel, sequences: Sequence[RunningSequence], weights: Hashable, growing: bool
    ) -> Tensor:
        with self.forward.sampling(weights):
            states = self.cache.last_hidden(model, sequences, weights, self.pack_tokens)
        if growing:
            self.cache.close_replay_log()
        return states

    def logits(self, model: PreTrainedModel, states: Tensor, columns: Columns) -> Tensor:
        return output_logits(model, states, columns, self._hardware)

    def _pack(
        self, model: PreTrainedModel, sequences: Sequence[Ids], positions: Positions, segments: Segments
    ) -> Tensor:
        """The states at `positions` of sequences that begin with the open `segments`."""
        tree = merge(sequences, segments.length)
        wanted = np.concatenate([path[list(each)] for path, each in zip(tree.paths, positions, strict=True)])
        last = self._run(model, tree, np.unique(wanted), segments, continued=False) if tree.spans else []
        slots, states = zip(*segments.states(), *last, strict=True)
        return torch.cat(states).index_select(0, self._tensor(np.searchsorted(np.concatenate(slots), wanted)))

    def _run(
        self, model: PreTrainedModel, tree: Tree, read: Indices, segments: Segments, continued: bool
    ) -> list[tuple[Indices, Tensor]]:
        """Runs a tree that continues `segments`, for its states in the slots `read`.

        Its chunks become segments. But unless it is to be `continued`, the last one's states are returned.
        """
        vision = vision_of(model)
        tokens, held = np.asarray(tree.tokens), segments.length
        depth = max(len(span.path) for span in tree.spans) - held
        chunked = self.chunking.applies(segments.with_activations + depth, self.pack_tokens)
        size = max(self.pack_tokens, MIN_PREFIX) if chunked else len(tokens)
        frozen_states = None
        if self.forward.frozen:
            starts = [span.start for span in tree.spans]
            frozen_states = self.cache.frozen_states(model, tree.sequences, starts, self.pack_tokens)
        ids = np.concatenate([tree.sequences[0][:held], tokens]).astype(np.int64) if vision else None
        forks = {int(span.path[span.start - 1]) for span in tree.spans if span.start}
        bounds = [0, *range(len(tokens), 0, -size)[::-1]]
        for first, end in pairwise(
            around_images(bounds, tokens) if vision and vision.attends_both_ways else bounds
        ):
            own = read[(held + first <= read) & (read < held + end)]
            slots = own if len(own) else np.array([held + first])  # Not every layer takes zero rows.
            spans = spans_between(tree.spans, held + first, held + end)
            below = None if frozen_states is None else frozen_states[first:end]
            run = partial(self._pass, model, tokens[first:end], spans, below, slots - held - first, ids)
            if end == len(tokens) and not continued:
                return [(slots, run(segments.store(), segments.state_table()))]
            inside = sorted(slot for slot in forks if held + first <= slot < held + end)
            segments.open(held + end, slots, run, keep_activations=not chunked, forks=inside)
        return []

    def _pass(
        self,
        model: PreTrainedModel,
        tokens: Indices,
        spans: Sequence[Span],
        frozen_states: Tensor | None,
        rows: Indices,
        ids: Indices | None,
        store: Store | None,
        states: StateTable,
    ) -> Tensor:
        layout = Layout(Spans.of(spans), self._hardware.device, store, self.flex, states, ids)
        return self.forward.last_hidden(model, tokens, layout, frozen_states, self._tensor(rows))

    def _tensor(self, indices: Indices) -> Tensor:
        return to_device(indices, self._hardware.device)
