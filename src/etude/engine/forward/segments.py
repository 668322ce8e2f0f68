"""Tokens whose keys and values later passes read: a prefix that packs share, or a chunk of a long sequence.

Later passes see detached copies of a segment's keys, values, recurrent states and last hidden states. Their
gradients add up beside the copies, and go back through the segment when the last pass that needs it is done.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from etude.engine.forward.packing import Indices
from etude.engine.forward.recurrent import State, StateTable
from etude.engine.kernels.attention.layout import Store

# Runs a segment with that store and those recurrent states, and gives its last hidden states.
Run = Callable[[Store, StateTable], Tensor]
# Recurrent states, by slot.
_Forks = dict[int, dict[torch.nn.Module, State]]


class _Held:
    """One layer's keys or values, for all open segments. Many small gradients would be lost in bf16."""

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self._gradient: Tensor | None = None

    def add_gradient(self, gradient: Tensor) -> None:
        if self._gradient is None:
            self._gradient = gradient.to(torch.float32, copy=True)
            return
        if (missing := len(gradient) - len(self._gradient)) > 0:
            self._gradient = pad(self._gradient, (0, 0, 0, 0, 0, missing))
        self._gradient[: len(gradient)].add_(gradient)

    def take_gradient(self, start: int) -> Tensor | None:
        """That of the rows from `start` on, if they have one."""
        if self._gradient is None or len(self._gradient) <= start:
            return None
        taken, self._gradient = self._gradient[start:], self._gradient[:start] if start else None
        return taken


class _Joined(torch.autograd.Function):
    """The first `start` rows that are held, and then a pass's own."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, held: _Held, start: int) -> Tensor:
        assert held.values is not None
        ctx.held, ctx.start = held, start
        return torch.cat([held.values[:start], own])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.held.add_gradient(gradient[: ctx.start])
        return gradient[ctx.start :], None, None


@dataclass(frozen=True)
class _Outputs:
    """A segment's own keys and values, by where they are held, and its recurrent and last hidden states."""

    own: dict[_Held, Tensor]
    forks: _Forks
    states: Tensor


@dataclass(frozen=True)
class _Segment:
    """`forks` and `states`, which is for the tokens in `slots`, are the copies.

    Without `outputs`, a backward pass must `run` it.
    """

    start: int
    end: int
    slots: Indices
    forks: _Forks
    states: Tensor
    keeps_activations: bool
    run: Run
    outputs: _Outputs | None


class Segments:
    """The open segments, each continuing the one before. Together they hold `length` tokens."""

    def __init__(self) -> None:
        self._open: list[_Segment] = []
        self._held: dict[int, tuple[_Held, _Held]] = {}

    @property
    def length(self) -> int:
        return self._open[-1].end if self._open else 0

    @property
    def with_activations(self) -> int:
        """How many of those tokens keep their activations."""
        return sum(each.end - each.start for each in self._open if each.keeps_activations)

    def states(self) -> list[tuple[Indices, Tensor]]:
        return [(each.slots, each.states) for each in self._open]

    def store(self) -> Store | None:
        """For a pass that no other continues."""
        return partial(self._store, self.length, None) if self._open else None

    def state_table(self, kept: _Forks | None = None) -> StateTable:
        return StateTable({slot: own for each in self._open for slot, own in each.forks.items()}, kept or {})

    def open(
        self, end: int, slots: Indices, run: Run, keep_activations: bool, forks: Iterable[int] = ()
    ) -> None:
        """Later passes may continue from its last token, and from the slots in `forks`."""
        recorded = torch.is_grad_enabled() and keep_activations
        with torch.set_grad_enabled(recorded):
            outputs = self._run(self.length, run, [*forks, end - 1])
        copies = {
            slot: {module: {key: _copy(x) for key, x in state.items()} for module, state in states.items()}
            for slot, states in outputs.forks.items()
        }
        states = _copy(outputs.states.float())
        self._open.append(
            _Segment(
                self.length, end, slots, copies, states, keep_activations, run, outputs if recorded else None
            )
        )

    def close_to(self, length: int) -> None:
        """Carry the gradients back through the segments that begin at `length` or later."""
        while self.length > length:
            self._backward(self._open.pop())
        if not self._open:
            self._held = {}

    def _backward(self, segment: _Segment) -> None:
        gradients = {held: held.take_gradient(segment.start) for pair in self._held.values() for held in pair}
        of_copies = [copy.grad for copy in (*_tensors(segment.forks), segment.states)]
        if all(gradient is None for gradient in (*gradients.values(), *of_copies)):
            return
        with torch.enable_grad():
            outputs = segment.outputs or self._run(segment.start, segment.run, segment.forks)
        pairs = [(x, gradients[held]) for held, x in outputs.own.items()]
        pairs += zip((*_tensors(outputs.forks), outputs.states), of_copies, strict=True)
        reached = [(x, gradient.to(x)) for x, gradient in pairs if x.requires_grad and gradient is not None]
        if reached:
            torch.autograd.backward([x for x, _ in reached], [gradient for _, gradient in reached])

    def _run(self, start: int, run: Run, forks: Iterable[int]) -> _Outputs:
        own: dict[_Held, Tensor] = {}
        kept: _Forks = {slot: {} for slot in forks}
        return _Outputs(own, kept, run(partial(self._store, start, own), self.state_table(kept)))

    def _store(
        self, start: int, own: dict[_Held, Tensor] | None, layer: int, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        def joined(x: Tensor, held: _Held) -> Tensor:
            whole = _Joined.apply(x, held, start) if start else x
            # A recomputed layer comes twice.
            if own is not None and held not in own:
                own[held], held.values = x, whole.detach()
            return whole

        keys, values = self._held.setdefault(layer, (_Held(), _Held()))
        return joined(key, keys), joined(value, values)


def _copy(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(torch.is_grad_enabled())


def _tensors(forks: _Forks) -> Iterator[Tensor]:
    return (x for states in forks.values() for state in states.values() for x in state.values())
