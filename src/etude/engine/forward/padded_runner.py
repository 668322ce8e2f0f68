"""The reference: one padded row for each turn, through the model's stock attention, cache and head."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from etude.engine.device.hardware import Hardware
from etude.engine.forward.model_inputs import row_inputs
from etude.engine.forward.packing import Ids
from etude.engine.forward.replay_log import ReplayLog
from etude.engine.forward.runner import Packs, Positions
from etude.engine.forward.sequence import MAX_RUNNING, RunningSequence
from etude.engine.logprobs.chunked import Columns


class PaddedRunner:
    name = "plain"
    max_running = MAX_RUNNING

    def __init__(self, hardware: Hardware, pack_tokens: int) -> None:
        self.pack_tokens = pack_tokens
        self.computed = 0
        self._hardware = hardware
        self.forget()

    @property
    def capacity(self) -> int:
        return 16 * self.pack_tokens

    def replay_log(self) -> ReplayLog:
        return []

    def restore(self, model: PreTrainedModel, replay_log: ReplayLog) -> None:
        self.forget()

    def forget(self) -> None:
        self._weights: Hashable = None
        self._running: dict[Ids, tuple[Cache, int]] = {}

    def packs(self, sequences: Sequence[Ids]) -> list[list[int]]:
        return self._by_length(sequences)

    def _by_length(self, sequences: Sequence[Ids]) -> list[list[int]]:
        packs: list[list[int]] = []
        for index in sorted(range(len(sequences)), key=lambda i: len(sequences[i])):
            if not packs or (len(packs[-1]) + 1) * len(sequences[index]) > self.pack_tokens:
                packs.append([])
            packs[-1].append(index)
        return packs

    def states(self, model: PreTrainedModel, sequences: Sequence[Ids], positions: Positions) -> Packs:
        return self._padded(partial(self._kept_logits, model), sequences, positions)

    def hidden(self, model: PreTrainedModel, sequences: Sequence[Ids], positions: Positions) -> Packs:
        return self._padded(partial(self._kept_hidden, model), sequences, positions)

    def extend(
        self, model: PreTrainedModel, sequences: Sequence[RunningSequence], weights: Hashable, growing: bool
    ) -> Tensor:
        contexts = [tuple(sequence.ids) for sequence in sequences]
        running = self._running if weights == self._weights else {}
        self._weights, self._running = weights, {}
        # Rows share a stock cache only when they are equally long, so that it never holds padding.
        cohorts: dict[tuple[int, int], list[int]] = {}
        single = []
        for index, context in enumerate(contexts):
            if context[:-1] in running:
                cohorts.setdefault((len(context), id(running[context[:-1]][0])), []).append(index)
            elif growing:
                cohorts.setdefault((len(context), 0), []).append(index)
            else:
                single.append(index)
        states: dict[int, Tensor] = {}
        for members in cohorts.values():
            logits = self._decode(model, [contexts[i] for i in members], running)
            states.update(zip(members, logits, strict=True))
        rows = [contexts[i] for i in single]
        for pack, logits in self.states(model, rows, [[len(row) - 1] for row in rows]):
            states.update(zip((single[i] for i in pack), logits, strict=True))
        return torch.stack([states[index] for index in range(len(contexts))])

    def logits(self, model: PreTrainedModel, states: Tensor, columns: Columns) -> Tensor:
        return (states if columns is None else states[:, columns]).float()

    def _padded(
        self,
        run: Callable[[list[Ids], Tensor, list[int]], Tensor],
        sequences: Sequence[Ids],
        positions: Positions,
    ) -> Packs:
        for pack in self._by_length(sequences):
            # Padding goes on the right, where no causal model can see it, recurrent ones included.
            width = max(len(sequences[i]) for i in pack)
            rows = [sequences[i] + (0,) * (width - len(sequences[i])) for i in pack]
            mask = self._tensor([[int(p < len(sequences[i])) for p in range(width)] for i in pack])
            kept = sorted({p for i in pack for p in positions[i]})
            column = {position: n for n, position in enumerate(kept)}
            picked = [row * len(kept) + column[p] for row, i in enumerate(pack) for p in positions[i]]
            yield pack, run(rows, mask, kept).flatten(0, 1).index_select(0, self._tensor(picked))

    def _kept_logits(self, model: PreTrainedModel, rows: list[Ids], mask: Tensor, kept: list[int]) -> Tensor:
        return self._forward(model, rows, kept, attention_mask=mask, use_cache=False)[0]

    def _kept_hidden(self, model: PreTrainedModel, rows: list[Ids], mask: Tensor, kept: list[int]) -> Tensor:
        self.computed += mask.numel()
        with self._hardware.autocast():
            output = model.base_model(
                **row_inputs(model, rows, len(rows[0])), attention_mask=mask, use_cache=False
            )
        return output.last_hidden_state.index_select(1, self._tensor(kept))

    def _decode(
        self, model: PreTrainedModel, rows: list[Ids], running: dict[Ids, tuple[Cache, int]]
    ) -> Tensor:
        if rows[0][:-1] in running:
            cache = running[rows[0][:-1]][0]
            cache.reorder_cache(self._tensor([running[row[:-1]][1] for row in rows]))
            logits, cache = self._forward(model, rows, [0], new=1, cache=cache, use_cache=True)
        else:
            logits, cache = self._forward(model, rows, [len(rows[0]) - 1], use_cache=True)
        if hasattr(cache, "reorder_cache"):
            self._running.update({row: (cache, n) for n, row in enumerate(rows)})
        return logits[:, 0]

    def _forward(
        self,
        model: PreTrainedModel,
        rows: list[Ids],
        kept: list[int],
        new: int | None = None,
        **options: object,
    ) -> tuple[Tensor, Cache]:
        """Runs the rows, or their last `new` tokens, for the logits of those `kept` and the model's cache."""
        new = new or len(rows[0])
        self.computed += len(rows) * new
        selects = "logits_to_keep" in inspect.signature(model.forward).parameters
        if selects:
            options["logits_to_keep"] = self._tensor(kept)
        with self._hardware.autocast():
            output = model(**options | row_inputs(model, rows, new))
        logits = output.logits if selects else output.logits.index_select(1, self._tensor(kept))
        return logits, getattr(output, "cache", None)

    def _tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, device=self._hardware.device)
