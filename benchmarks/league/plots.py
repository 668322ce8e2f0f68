"""The league's plots."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.league.records import Row
from benchmarks.league.standings import START, League, Standing, ranked, timed_on

# A contest with more entries gets a ranking. A smaller one gets curves, if each entry has marks.
_MAX_CURVES = 12


def draw(league: League, folder: Path) -> None:
    played = [[each for each in ranked(contest.values()) if each.runs] for contest in league.values()]
    folder.mkdir(exist_ok=True)
    for standings in filter(None, played):
        contest = standings[0].entry.contest
        if len(standings) > _MAX_CURVES or all(each.entry.marks for each in standings):
            plot = _race if contest.marks else _ranking if len(standings) > _MAX_CURVES else _curves
            figure = plot(standings)
            with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "etude"}):
                figure.savefig(folder / f"league-{contest.name}.svg", metadata={"Date": None})


def _ranking(standings: Sequence[Standing]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axis = figure.subplots()
    for place, standing in enumerate(standings):
        taught = standing.mean("teacher") or standing.mean("questions")
        axis.plot([place] * len(standing.runs), standing.successes(), ".-", color="C1" if taught else "C0")
    starts = [statistics.fmean(standing.successes(START)) for standing in standings]
    axis.plot(starts, "_", color="grey", label="start")
    axis.plot([], "C0.-", label="from its own episodes")
    axis.plot([], "C1.-", label="with a teacher or helper")
    axis.set_xticks(range(len(standings)), [each.entry.label for each in standings], rotation=90, fontsize=8)
    axis.set(ylabel="Held-out success of each seed", ylim=(0, 1.02), xlim=(-1, len(standings)))
    axis.yaxis.set_major_formatter(PercentFormatter(1))
    axis.legend(frameon=False, loc="lower left", fontsize=8)
    return figure


def _curves(standings: Sequence[Standing]) -> Figure:
    """A panel for each entry, and a line for each seed."""
    columns = min(len(standings), 5)
    rows = -(-len(standings) // columns)
    figure = Figure(figsize=(9, 0.6 + 1.7 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flatten()
    for axis, standing in zip(axes, standings, strict=False):
        for run in standing.runs:
            points = _points(run)
            axis.plot([p["episodes"] for p in points], [p["success"] for p in points], "C0.-", lw=1)
        axis.set_title(standing.entry.label, fontsize=9)
        axis.set(ylim=(-0.02, 1.02))
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    for axis in axes[len(standings) :]:
        axis.set_visible(False)
    figure.supxlabel("Episodes", fontsize=10)
    figure.supylabel("Held-out success", fontsize=10)
    return figure


def _race(standings: Sequence[Standing]) -> Figure:
    """Each entry's mean and range over seeds, against episodes and against time."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    machine = timed_on(standings)
    for place, standing in enumerate(standings):
        style = {"color": f"C{place}", "label": standing.entry.label}
        _band(axes[0], standing.runs, "episodes", **style)
        _band(axes[1], standing.runs_on(machine), "seconds", **style)
    axes[0].set_xlabel("Episodes")
    axes[1].set_xlabel("CPU seconds")
    axes[0].set_ylabel("Held-out success")
    axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=8)
    return figure


def _band(axis: Axes, runs: Sequence[Row], cost: str, color: str, label: str) -> None:
    moments = list(zip(*map(_points, runs), strict=False))
    spent = [statistics.fmean(point[cost] for point in seeds) for seeds in moments]
    successes = [[point["success"] for point in seeds] for seeds in moments]
    axis.plot(spent, list(map(statistics.fmean, successes)), ".-", color=color, label=label)
    axis.fill_between(
        spent, list(map(min, successes)), list(map(max, successes)), color=color, alpha=0.15, lw=0
    )


def _points(run: Row) -> list[Row]:
    end = {"episodes": run["own"] + run["teacher"], "seconds": run["seconds"], **run["end"]}
    return [{"episodes": 0, "seconds": 0, **run["start"]}, *run["curve"], end]
