"""Merges token sequences into prefix trees, so that a shared token is computed once.

In sorted order a sequence shares the most with the one before it, so sorting is the whole algorithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from etude.core.token_ids import Ids
from etude.utils.sequences import common_prefix

Indices = NDArray[np.int64]

# A pass reads every weight however few its tokens, so a shorter shared stretch is cheaper to repeat.
MIN_PREFIX = 32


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
    """`tokens` is the spans laid end to end, and `paths[i]` finds the given sequence `i` in it.

    `sequences` are those that the spans come from.
    """

    tokens: list[int]
    sequences: list[Ids]
    spans: list[Span]
    paths: list[Indices]


@dataclass(frozen=True)
class Pack:
    """A micro-batch. Its members all begin with shared prefixes, which end at these positions."""

    members: list[int]
    prefix_ends: tuple[int, ...]


def positions_of(spans: Sequence[Span]) -> Indices:
    return np.concatenate([np.arange(span.start, len(span.path)) for span in spans])


def shared_length(a: Indices, b: Indices) -> int:
    """Paths in a tree never meet again once they have parted."""
    overlap = min(len(a), len(b))
    return int(np.count_nonzero(a[:overlap] == b[:overlap]))


def around_images(bounds: Sequence[int] | Indices, tokens: Indices) -> list[int]:
    """Places at which to cut `tokens`, each moved back to the start of the run of patches that it is in."""
    whole = np.flatnonzero(np.concatenate([[True], (tokens[:-1] >= 0) | (tokens[1:] >= 0), [True]]))
    return np.unique(whole[np.searchsorted(whole, bounds, side="right") - 1]).tolist()


def merge(sequences: Sequence[Ids], held: int = 0) -> Tree:
    """The first `held` tokens are common to all and are left out. They keep their places in the paths."""
    tokens: list[int] = []
    spans: list[Span] = []
    distinct: list[Ids] = []
    paths: dict[int, Indices] = {}
    previous, path = sequences[0][:held], np.arange(held)
    for n in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[n]
        if (shared := common_prefix(previous, sequence)) < len(sequence):
            path = np.concatenate([path[:shared], held + len(tokens) + np.arange(len(sequence) - shared)])
            spans.append(Span(path, shared))
            distinct.append(sequence)
            tokens += sequence[shared:]
        paths[n], previous = path, sequence
    return Tree(tokens, distinct, spans, [paths[n] for n in range(len(sequences))])


def split_into_packs(sequences: Sequence[Ids], budget: int) -> list[Pack]:
    """Packs of whole branches, in depth-first order. What several packs share is computed once.

    With its prefixes, a pack holds its longest sequence and at most `budget` more tokens. Where that is too
    much, `chunking` cuts the pack's pass.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    lengths = np.array([len(sequences[i]) for i in order])
    shared = np.array([0, *(common_prefix(sequences[a], sequences[b]) for a, b in pairwise(order))])

    def fits(first: int, end: int) -> bool:
        return lengths[first:end].sum() - shared[first + 1 : end].sum() - lengths[first:end].max() <= budget

    packs = []
    waiting: list[tuple[int, int, tuple[int, ...]]] = [(0, len(order), ())] if order else []
    while waiting:
        first, end, ends = waiting.pop()
        if fits(first, end):
            packs.append(Pack(order[first:end], ends))
            continue
        fork = int(shared[first + 1 : end].min())
        if fork - max(ends, default=0) >= MIN_PREFIX:
            ends = (*ends, fork)
        branches = (first + 1 + np.flatnonzero(shared[first + 1 : end] == fork)).tolist()
        bounds = [first]
        for start, stop in pairwise([*branches, end]):
            if not fits(bounds[-1], stop):
                bounds.append(start)
        waiting += [(start, stop, ends) for start, stop in pairwise([*bounds, end])][::-1]
    return packs
