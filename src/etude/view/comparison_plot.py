"""A comparison as a picture: each row's mean over seeds in a band of their range, and its difference."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from etude.report.comparison import Row
from etude.report.measures import is_share
from etude.store.outputs import Output
from etude.utils.errors import UsageError
from etude.utils.extras import need
from etude.utils.text import one_line
from etude.view.overview import overview

_MAKER = "Drawn by etude compare"
PLOTS = Output("a plot of Etude's", lambda content: content.find(_MAKER.encode()) >= 0)
# By step, the episodes so far and the metric.
Curve = Mapping[int, tuple[float, float]]


def check_picture(file: Path) -> None:
    if file.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise UsageError(f"--plot is {file}, but must name an .svg, .png or .pdf file.")
    PLOTS.check(file)
    need("matplotlib", "plots")


def plot_comparison(rows: Sequence[Row], file: Path) -> None:
    figure = need("matplotlib.figure", "plots").Figure(figsize=(10, 3.6), layout="constrained")
    curves, differences = figure.subplots(1, 2, width_ratios=[3, 2])
    metric, labels = rows[0].metric, [one_line(row.label) for row in rows]
    factor = 100 if is_share(metric) else 1
    for n, row in enumerate(rows):
        runs = list(map(overview, row.runs))
        held_out = [_held_out(run, metric) for run in runs]
        training = [_training(run, "reward_mean" if metric == "reward" else metric) for run in runs]
        for seeds, style in ((training, {"lw": 1, "alpha": 0.6}), (held_out, {"lw": 2, "marker": "o"})):
            if points := _over_seeds(seeds, factor):
                episodes, low, mean, high = zip(*points, strict=True)
                curves.plot(episodes, mean, f"C{n}", **style)
                curves.fill_between(episodes, low, high, color=f"C{n}", alpha=0.12, lw=0)
        if row.difference_interval:
            differences.plot([factor * bound for bound in row.difference_interval], [n, n], f"C{n}")
        differences.plot(
            float("nan") if row.verdict == "other tasks" else factor * (row.difference or 0), n, f"C{n}o"
        )
    unit = ", %" if is_share(metric) else ""
    curves.set(xlabel="Episodes. Dots are held out, and a band is the range of seeds")
    curves.set_ylabel(f"{one_line(metric)}{unit}", parse_math=False)
    if is_share(metric):
        curves.set(ylim=(-2, 102))
    differences.set_yticks(range(len(rows)), labels, parse_math=False)
    for n, label in enumerate(differences.get_yticklabels()):
        label.set_color(f"C{n}")
    differences.set(xlabel="Against the first, with a 95% interval", ylim=(len(rows) - 0.5, -0.5))
    differences.axvline(0, color="grey", lw=0.5)
    kind = file.suffix[1:].lower()
    with PLOTS.replacing(file) as partial:
        figure.savefig(partial, format=kind, metadata={"Software" if kind == "png" else "Creator": _MAKER})


def _held_out(run: Mapping[str, Any], metric: str) -> Curve:
    results = [result for result in run["held_out"] if metric in result["figures"]]
    return {result["step"]: (result["total_episodes"], result["figures"][metric]) for result in results}


def _training(run: Mapping[str, Any], metric: str) -> Curve:
    columns = (run["curves"].get(key, []) for key in ("step", "total_episodes", metric))
    return {step: (x, y) for step, x, y in zip(*columns, strict=False) if y is not None}


def _over_seeds(seeds: Sequence[Curve], factor: float) -> list[tuple[float, float, float, float]]:
    """At each step that all seeds have: their mean episodes, and the least, mean and greatest value."""
    found = []
    for step in sorted(step for step in seeds[0] if all(step in seed for seed in seeds)):
        episodes, values = zip(*(seed[step] for seed in seeds), strict=True)
        found.append((fmean(episodes), factor * min(values), factor * fmean(values), factor * max(values)))
    return found
