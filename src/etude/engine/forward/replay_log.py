"""Rounding depends on what shares a pass, so a cache is rebuilt exactly from the passes that filled it."""

from array import array
from collections.abc import Iterator

from etude.engine.forward.packing import Indices
from etude.engine.forward.spans import ROOT, Spans

# Runs of tokens, each with the slot that it continues. Slots are numbered in the order of the log.
Fill = list[tuple[int, tuple[int, ...]]]
ReplayLog = list[Fill]


def logged(spans: Spans, ids: Indices) -> Fill:
    """`ids` has the token in each slot."""
    return [
        (int(span.path[span.start - 1]) if span.start else ROOT, tuple(ids[span.path[span.start :]].tolist()))
        for span in spans
    ]


def passes_of(log: ReplayLog) -> Iterator[list["array[int]"]]:
    """The whole sequences of each pass. Raises IndexError for a slot that is not there."""
    ending_in: list[tuple[array[int], int]] = []
    for fill in log:
        sequences = []
        for parent, run in fill:
            before, length = (array("q"), 0) if parent == ROOT else ending_in[parent]
            sequences.append(ids := before[:length] + array("q", run))
            ending_in += [(ids, end) for end in range(length + 1, len(ids) + 1)]
        yield sequences


def size_of(log: ReplayLog) -> int:
    return sum(len(ids) for fill in log for _, ids in fill)
