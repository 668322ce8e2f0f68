"""Merges token sequences into prefix trees, so that a shared token is computed once.

In sorted order a sequence shares the most with the one before it, so sorting is the whole algorithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from etude.core.sequences import common_prefix

Ids = tuple[int, ...]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Span:
    """The tokens that one sequence adds to a tree: those from position `start` on.

    `path[p]` is where the keys and values of the sequence's token at position `p` are found.
    """

    path: Indices
    start: int

    @property
    def size(self) -> int:
        return len(self.path) - self.start


@dataclass(frozen=True)
class Tree:
    """`tokens` is the spans laid end to end, and `paths[i]` finds sequence `i` in it."""

    tokens: list[int]
    spans: list[Span]
    paths: list[Indices]


def merge(sequences: Sequence[Ids]) -> Tree:
    tokens: list[int] = []
    spans: list[Span] = []
    paths: dict[Ids, Indices] = {(): np.empty(0, np.int64)}
    previous: Ids = ()
    for sequence in sorted(set(sequences)):
        shared = common_prefix(previous, sequence)
        added = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
        paths[sequence] = np.concatenate([paths[previous][:shared], added])
        spans.append(Span(paths[sequence], shared))
        tokens += sequence[shared:]
        previous = sequence
    return Tree(tokens, spans, [paths[sequence] for sequence in sequences])


def cut(sequences: Sequence[Ids], budget: int) -> list[list[int]]:
    """Indices of the sequences, in packs whose trees hold at most `budget` tokens.

    A longer sequence is never cut. Its pack also takes its own prefixes, which cost nothing.
    """
    packs: list[list[int]] = []
    size = 0
    previous: Ids = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        size += len(sequence) - common_prefix(previous, sequence)
        if not packs or size > max(budget, len(sequence)):
            packs.append([])
            size = len(sequence)
        packs[-1].append(index)
        previous = sequence
    return packs
