"""Each method beside its control, which lacks its mechanism."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.league.standings import END, START, Estimate, League, Moment, Standing, difference
from benchmarks.league.suite import Control


@dataclass(frozen=True)
class Comparison:
    """The end of `ours` against `theirs` at the moment `against`, on the same tasks and seeds."""

    control: Control
    ours: Standing
    theirs: Standing
    against: Moment

    @property
    def complete(self) -> bool:
        return self.ours.complete and self.theirs.complete

    @property
    def successes(self) -> tuple[float, float]:
        return statistics.fmean(self.ours.successes()), statistics.fmean(self.theirs.successes(self.against))

    @property
    def difference(self) -> Estimate:
        return difference(self.ours, self.theirs, END, self.against)

    @property
    def idle(self) -> bool:
        """A run repeats exactly, so a mechanism that never acted leaves the control's very results."""
        return all(
            (END(own)["wins"], own["tokens"]) == (self.against(other)["wins"], other["tokens"])
            for own, other in zip(self.ours.runs, self.theirs.runs, strict=True)
        )


def comparisons(league: League) -> Iterator[Comparison]:
    for standings in league.values():
        for label, ours in standings.items():
            if control := ours.entry.contest.controls.get(label):
                theirs = standings[control.entry or label]
                yield Comparison(control, ours, theirs, END if control.entry else START)
