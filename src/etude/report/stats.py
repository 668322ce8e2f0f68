"""95% intervals for success, and for a difference in success on the same tasks."""

import math
import statistics
from collections.abc import Sequence

QUANTILE = 0.975
# For each seed, the success at each task.
Table = Sequence[Sequence[float]]


def wilson_interval(wins: float, total: float) -> list[float]:
    """SciPy's `binomtest` takes only whole numbers, and a task with several samples is won in part."""
    if not total:
        return [0.0, 1.0]
    z = statistics.NormalDist().inv_cdf(QUANTILE)
    middle = (wins + z * z / 2) / (total + z * z)
    half = z * math.sqrt(wins * (total - wins) / total + z * z / 4) / (total + z * z)
    return [middle - half if wins else 0.0, middle + half if wins < total else 1.0]


def paired_difference(ours: Table, theirs: Table, scale: float = 1.0) -> tuple[float, float, float]:
    """The mean of ours less theirs, and its bounds. `scale` is the most that two of the values can differ.

    The variance is that over tasks, plus each side's over seeds, with Welch's degrees of freedom. Half a task
    is added that each side wins, so that agreement on a few tasks does not pass for certainty.
    """
    from scipy.special import (
        stdtrit,
    )  # Student's quantile. `scipy.stats` takes three times as long to import.

    sides = ([statistics.fmean(column) for column in zip(*table, strict=True)] for table in (ours, theirs))
    gaps = [a - b for a, b in zip(*sides, strict=True)]
    count, mean = len(gaps) + 1, statistics.fmean(gaps)
    over_tasks = (
        (math.fsum(gap**2 for gap in gaps) + scale**2) / count - (math.fsum(gaps) / count) ** 2
    ) / count
    parts = [(over_tasks, count - 1)] + [
        (statistics.variance(map(statistics.fmean, table)) / len(table), len(table) - 1)
        for table in (ours, theirs)
        if len(table) > 1
    ]
    variance = sum(part for part, _ in parts)
    # Rounded down, which errs on the wide side.
    degrees = max(math.floor(variance**2 / sum(part**2 / own for part, own in parts)), 1)
    half = float(stdtrit(degrees, QUANTILE)) * math.sqrt(variance)
    return mean, max(mean - half, -scale), min(mean + half, scale)
