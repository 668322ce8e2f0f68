"""Runs a recurrent module over a tree, with Transformers' own code and so with its optional GPU kernels.

The tree is cut into stretches without forks. Each starts from the state that its parent token left.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from etude.engine.forward.spans import ROOT, Spans

# A module's tensors after one token, by their kind and number.
State = dict[tuple[str, int], Tensor]
# The input of a token that the rest of a state has yet to take in.
_PENDING = ("pending", 0)


@dataclass(frozen=True)
class StateTable:
    """By slot: the states that a pass may continue from, and those that it is to fill in.

    `sampling` allows the kernels for one token, which work in place and have no backward pass.
    """

    held: Mapping[int, Mapping[Module, State]] = field(default_factory=dict)
    kept: Mapping[int, dict[Module, State]] = field(default_factory=dict)
    sampling: bool = False


@dataclass(frozen=True)
class _Stretch:
    """The tokens of the pass from row `first` on. `last` is the slot of the last, if its state is needed."""

    first: int
    size: int
    parent: int
    last: int | None


class Recurrence:
    """One pass. Its recurrent modules all share the cutting into stretches."""

    def __init__(self, spans: Spans, table: StateTable) -> None:
        self._table = table
        self._stretches = _stretches(spans, table)
        self._batches = _batches(self._stretches)

    def run(self, module: Module, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        """In place of the module's `forward`."""
        inputs, after = hidden_states[0], dict[int, State]()
        # One split has one gradient, where a slice for each stretch would have the whole pass's each.
        sizes = [each.size for each in self._stretches]
        pieces = dict(zip(self._stretches, inputs.split(sizes), strict=True))
        outputs: dict[_Stretch, Tensor] = {}

        def before(stretch: _Stretch) -> State:
            if stretch.parent == ROOT:
                return {}
            return after.get(stretch.parent) or self._table.held[stretch.parent][module]

        for batch in self._batches:
            alike: dict[frozenset[tuple[str, int]], list[_Stretch]] = {}
            for stretch in batch:
                alike.setdefault(frozenset(before(stretch)), []).append(stretch)
            for members in alike.values():
                found = self._advance(module, [pieces[each] for each in members], list(map(before, members)))
                for stretch, output, state in zip(members, *found, strict=True):
                    outputs[stretch] = output[: stretch.size] if len(output) > stretch.size else output
                    if stretch.last is not None:
                        after[stretch.last] = state
        for slot, states in self._table.kept.items():
            # A recomputed layer comes twice. A view would hold on to its whole batch.
            states.setdefault(module, {key: tensor.clone() for key, tensor in after[slot].items()})
        return torch.cat([outputs[stretch] for stretch in self._stretches])[None]

    def _advance(
        self, module: Module, pieces: Sequence[Tensor], states: Sequence[State]
    ) -> tuple[Sequence[Tensor], Sequence[State]]:
        """Pieces of unequal length are padded at their ends, which spoils only their states."""
        stacked = {key: torch.stack([state[key] for state in states]) for key in states[0]}
        inputs = torch.nn.utils.rnn.pad_sequence(list(pieces), batch_first=True)
        if (pending := stacked.pop(_PENDING, None)) is not None:
            inputs = torch.cat([pending, inputs], dim=1)
        waits = inputs.shape[1] == 1 and not self._table.sampling
        cache = StateCache(stacked, in_place=self._table.sampling)
        with _short_chunks(module, inputs):
            outputs = type(module).forward(
                module, pad(inputs, (0, 0, 0, 1)) if waits else inputs, cache=cache
            )
        if waits:
            after = [{**state, _PENDING: piece} for state, piece in zip(states, pieces, strict=True)]
        else:
            rows = zip(*(tensor.unbind() for tensor in cache.states.values()), strict=True)
            after = [dict(zip(cache.states, row, strict=True)) for row in rows]
        return (outputs if pending is None else outputs[:, 1:]).unbind(), after


class StateCache:
    """What a recurrent module asks of Transformers' `Cache`. Unless `in_place`, gradients pass through it."""

    def __init__(self, states: State, in_place: bool = False) -> None:
        self.states = dict(states)
        self._in_place = in_place

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        before = self.get_conv_state(layer_idx, state_idx)
        whole = pad(inputs, (conv_kernel_size, 0)) if before is None else torch.cat([before, inputs], dim=-1)
        self.states["conv", state_idx] = whole[..., -conv_kernel_size:]
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.states["recurrent", state_idx] = state
        return state

    def is_recording_past(self, layer_idx: int) -> bool:
        return not self._in_place

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Positions are the tree's business."""


@torch.no_grad()
def continues_from_state(module: Module, like: Tensor) -> bool:
    """Whether it can take several tokens after a state. The first Mamba's scan always starts from zero.

    `like` has the width, dtype and device of its input.
    """
    inputs = torch.randn((1, 2, like.shape[-1]), generator=torch.Generator().manual_seed(0)).to(like)
    type(module).forward(module, inputs, cache=(cache := StateCache({})))

    def output(states: State) -> Tensor:
        return type(module).forward(module, inputs, cache=StateCache(states))

    usual = output(cache.states)
    moved = ({**cache.states, key: state + 100} for key, state in cache.states.items())
    return not any(torch.equal(output(states), usual) for states in moved)


@contextmanager
def _short_chunks(module: Module, inputs: Tensor) -> Iterator[None]:
    """On a CPU, Mamba-2 pads its input to a chunk of hundreds of tokens, and the cost is quadratic."""
    usual = vars(module).get("chunk_size")
    if not usual or not inputs.is_cpu:
        yield
        return
    vars(module)["chunk_size"] = min(usual, max(inputs.shape[1], 2), 64)
    try:
        yield
    finally:
        vars(module)["chunk_size"] = usual


def _stretches(spans: Spans, table: StateTable) -> list[_Stretch]:
    slots, span_ends = spans.slots, np.cumsum(spans.sizes)
    needed = np.isin(slots, [*spans.parents, *table.kept])
    ends = np.union1d(np.flatnonzero(needed) + 1, span_ends)
    firsts = np.append(0, ends[:-1])
    parents = np.append(ROOT, slots[:-1])
    parents[span_ends - spans.sizes] = spans.parents
    return [
        _Stretch(first, end - first, int(parents[first]), int(slots[end - 1]) if needed[end - 1] else None)
        for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)
    ]


def _batches(stretches: Sequence[_Stretch]) -> list[list[_Stretch]]:
    """Parents come before their children. Leaves come last, together with those of up to twice their size."""
    depths: dict[int, int] = {}

    def place(stretch: _Stretch) -> tuple[int, int]:
        if stretch.last is None:
            return len(stretches), stretch.size.bit_length()
        return depths[stretch.last], stretch.size

    for stretch in stretches:
        if stretch.last is not None:
            depths[stretch.last] = depths.get(stretch.parent, -1) + 1
    return [list(batch) for _, batch in groupby(sorted(stretches, key=place), key=place)]
