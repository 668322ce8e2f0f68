"""What the runs of an entry add up to."""

import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from benchmarks.league.records import Row, runs_of, wins_of
from benchmarks.league.suite import SEEDS, Contest, Entry, entries_of
from benchmarks.league.versions import method_digest
from etude.report.stats import paired_difference

# Picks one of a run's evaluations.
Moment = Callable[[Row], Row]
START, END = itemgetter("start"), itemgetter("end")
# A mean, and the bounds of its 95% interval.
Estimate = tuple[float, float, float]


@dataclass(frozen=True)
class Standing:
    """`runs` are those that finished, and `errors` say why the others did not."""

    entry: Entry
    runs: list[Row]
    errors: list[str]

    @property
    def complete(self) -> bool:
        return len(self.runs) == len(SEEDS)

    @property
    def changed(self) -> bool:
        """Whether the method's code is no longer that of some run."""
        return any(run.get("code") != method_digest(self.entry.method) for run in self.runs)

    def successes(self, moment: Moment = END) -> list[float]:
        return [moment(run)["success"] for run in self.runs]

    def runs_on(self, machine: str) -> list[Row]:
        return [run for run in self.runs if _machine(run) == machine]

    def mean(self, key: str) -> float:
        return statistics.fmean(run[key] for run in self.runs)

    @property
    def gain(self) -> Estimate:
        return difference(self, self, END, START)

    @property
    def improved(self) -> bool:
        return bool(self.runs) and self.gain[1] > 0


# By contest and entry.
League = Mapping[str, Mapping[str, Standing]]


def standings_of(contest: Contest, results: Path) -> dict[str, Standing]:
    found = {}
    for entry in entries_of(contest):
        rows = [row for _, row in sorted(runs_of(entry, results).items())]
        errors = [row["error"] for row in rows if "error" in row]
        found[entry.label] = Standing(entry, [row for row in rows if "error" not in row], errors)
    return found


def ranked(standings: Iterable[Standing]) -> list[Standing]:
    """The best first, without the controls."""
    rivals = [each for each in standings if not each.entry.is_control]
    return sorted(rivals, key=lambda each: -statistics.fmean(each.successes() or [-1]))


def timed_on(standings: Collection[Standing]) -> str:
    """The CPU and precision that ran most entries. Times on another cannot be compared with its times."""
    entries = Counter(machine for each in standings for machine in set(map(_machine, each.runs)))
    runs = Counter(_machine(run) for each in standings for run in each.runs)
    return max(runs, key=lambda machine: (entries[machine], runs[machine]), default="")


def _machine(run: Row) -> str:
    return f"{run['cpu']} in {run['precision']}"


def difference(ours: Standing, theirs: Standing, at: Moment, against: Moment) -> Estimate:
    """In success on the same tasks."""
    return paired_difference(
        [wins_of(at(run)) for run in ours.runs], [wins_of(against(run)) for run in theirs.runs]
    )


def in_points(estimate: Estimate) -> str:
    points = (f"{round(100 * value):+d}".replace("-", "\N{MINUS SIGN}") for value in estimate)
    return "{} ({} to {})".format(*points)
