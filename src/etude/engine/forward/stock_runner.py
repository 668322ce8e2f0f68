"""For a model that cannot run as a tree: Transformers' own attention and cache, at a cost linear in turns.

An episode whose history only grows is one row in training. In sampling its cache lasts from turn to turn.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import filterfalse

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from etude.engine.device.hardware import Hardware
from etude.engine.forward.packing import Ids
from etude.engine.forward.padded_runner import PaddedRunner
from etude.engine.forward.runner import Packs, Positions
from etude.engine.forward.sequence import RunningSequence
from etude.engine.forward.stock_cache import CachedSequence, batch_of


@dataclass(frozen=True)
class _Row:
    """A running sequence's first `length` tokens are this `number` of the cache's rows."""

    cache: DynamicCache
    number: int
    length: int

    def alone(self) -> CachedSequence:
        return CachedSequence.of(self.cache, self.number, self.length)


class StockRunner(PaddedRunner):
    """With `stepwise`, recurrent layers take the tokens after a state one by one, as some scans require."""

    name = "stock"

    def __init__(self, hardware: Hardware, pack_tokens: int, stepwise: bool) -> None:
        super().__init__(hardware, pack_tokens)
        self._stepwise = stepwise

    def forget(self) -> None:
        super().forget()
        self._rows: dict[RunningSequence, _Row] = {}
        self._kept: OrderedDict[Ids, CachedSequence] = OrderedDict()
        self._kept_bytes = 0

    def release(self) -> bool:
        """Says whether it held any memory."""
        held = bool(self._rows or self._kept)
        self.forget()
        return held

    def packs(self, sequences: Sequence[Ids]) -> list[list[int]]:
        episodes = _episodes(sequences)
        rows = self._by_length([sequences[members[0]] for members in episodes])
        return [[index for row in pack for index in episodes[row]] for pack in rows]

    def extend(
        self, model: PreTrainedModel, sequences: Sequence[RunningSequence], weights: Hashable, growing: bool
    ) -> Tensor:
        if weights != self._weights:
            self.forget()
        # A pass that fails may leave its cache half written.
        earlier, self._rows, self._weights = self._rows, {}, weights
        decoding = [s for s in sequences if s in earlier and len(s.ids) == earlier[s].length + 1]
        for sequence in filterfalse(set(decoding).__contains__, earlier):
            self._keep(tuple(sequence.ids[: earlier[sequence].length]), earlier[sequence].alone())
        rows, states = {}, {}
        if decoding:
            cache, logits = self._decode_padded(model, decoding, [earlier[each] for each in decoding])
            rows = {each: _Row(cache, n, len(each.ids)) for n, each in enumerate(decoding)}
            states = dict(zip(decoding, logits, strict=True))
        prefilled: dict[Ids, tuple[Tensor, _Row]] = {}
        for sequence in (each for each in sequences if each not in states):
            if (ids := tuple(sequence.ids)) not in prefilled:
                prefilled[ids] = self._prefill(model, ids)
            states[sequence], rows[sequence] = prefilled[ids]
        self._rows = rows
        return torch.stack([states[sequence] for sequence in sequences])

    def _padded(
        self,
        run: Callable[[list[Ids], Tensor, list[int]], Tensor],
        sequences: Sequence[Ids],
        positions: Positions,
    ) -> Packs:
        episodes = _episodes(sequences)
        rows = [sequences[members[0]] for members in episodes]
        wanted = [[position for index in members for position in positions[index]] for members in episodes]
        for pack, states in super()._padded(run, rows, wanted):
            yield [index for row in pack for index in episodes[row]], states

    def _prefill(self, model: PreTrainedModel, ids: Ids) -> tuple[Tensor, _Row]:
        # Transformers lays out the mask of an image only from a sequence's start.
        lengths = {len(kept) for kept in self._kept if len(kept) < len(ids)}
        held = max((n for n in lengths if ids[:n] in self._kept and min(ids[n:]) >= 0), default=0)
        cache = batch_of(model.config, [self._kept[ids[:held]]] if held else [])
        if held and self._stepwise:
            cache.activate_past_recording(recurrent_states_to_keep=len(ids) - held)
        logits = self._continue(model, [ids], len(ids) - held, cache)
        self._keep(ids, alone := CachedSequence.of(cache, 0, len(ids)))
        return logits[0], _Row(batch_of(model.config, [alone]) if self._stepwise else cache, 0, len(ids))

    def _decode_padded(
        self, model: PreTrainedModel, sequences: Sequence[RunningSequence], rows: Sequence[_Row]
    ) -> tuple[DynamicCache, Tensor]:
        cache = rows[0].cache
        longest = max(row.length for row in rows)
        if all(row.cache is cache for row in rows) and cache.get_seq_length() == longest:
            cache.reorder_cache(self._tensor([row.number for row in rows]))
        else:
            cache = batch_of(model.config, [row.alone() for row in rows])
        return cache, self._continue(model, [tuple(each.ids) for each in sequences], 1, cache)

    def _continue(self, model: PreTrainedModel, rows: list[Ids], new: int, cache: DynamicCache) -> Tensor:
        """The logits after the rows, of which `cache` holds all but the last `new` tokens."""
        lengths = self._tensor([len(row) for row in rows])[:, None]
        positions = torch.arange(-max(map(len, rows)), 0, device=lengths.device) + lengths
        is_padded = len(rows) > 1 and any(isinstance(layer, DynamicLayer) for layer in cache.layers)
        options = {"attention_mask": (positions >= 0).long()} if is_padded else {}
        if "position_ids" in inspect.signature(model.forward).parameters:
            options["position_ids"] = positions[:, -new:]
        return self._forward(model, rows, [new - 1], new, cache=cache, use_cache=True, **options)[0][:, 0]

    def _keep(self, ids: Ids, cached: CachedSequence) -> None:
        if ids not in self._kept:
            self._kept[ids] = cached
            self._kept_bytes += cached.nbytes
        self._kept.move_to_end(ids)
        # The other half is for the running sequences.
        while self._kept_bytes > self._hardware.cache_bytes // 2:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes


def _episodes(sequences: Sequence[Ids]) -> list[list[int]]:
    """Each sequence that begins no other, followed by some of those that begin it."""
    episodes: list[list[int]] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__, reverse=True):
        if episodes and sequences[episodes[-1][0]][: len(sequences[index])] == sequences[index]:
            episodes[-1].append(index)
        else:
            episodes.append([index])
    return episodes
