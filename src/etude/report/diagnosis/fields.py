"""Success by the fields of the tasks, and which fields separate failure from success."""

import bisect
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from etude.core.task import Fields
from etude.report.diagnosis.by_task import Samples
from etude.report.stats import wilson_interval
from etude.utils.errors import UsageError

# A field with more values is cut into quartiles if they are numbers, and else only shown if asked for.
MOST_VALUES = 24
SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class ValueSuccess:
    """The 95% interval counts each task once."""

    value: str
    tasks: int
    success: float
    success_interval: Sequence[float]


@dataclass(frozen=True)
class FieldSuccess:
    """`values` has the weakest first. `p_value` is a G-test's, times the number of fields that were tried."""

    name: str
    values: list[ValueSuccess]
    p_value: float
    separates: bool


def success_by_field(tasks: Sequence[Samples], wanted: str | None = None) -> list[FieldSuccess]:
    """The `wanted` field, and then each that has few enough values, the most telling first."""
    data = [Fields(each.task.data) for each in tasks]
    names = list(dict.fromkeys(name for fields in data for name in fields))
    if wanted and not any(wanted in fields for fields in data):
        raise UsageError(f"The tasks have no field {wanted!r}, only {', '.join(names) or 'none'}.")
    grouped: dict[str, dict[str, list[float]]] = {}
    for name in names:
        groups: dict[str, list[float]] = {}
        for value, task in zip(_values([fields.get(name, "") for fields in data]), tasks, strict=True):
            groups.setdefault(value, []).append(task.success)
        if _is_named(name, wanted) or 1 < len(groups) <= min(MOST_VALUES, len(tasks) / 2):
            grouped[name] = groups
    found = []
    for name, groups in grouped.items():
        p_value = min(_g_test(list(groups.values())) * len(grouped), 1.0)
        values = [
            ValueSuccess(value, len(own), statistics.fmean(own), wilson_interval(sum(own), len(own)))
            for value, own in groups.items()
        ]
        values.sort(key=lambda each: (each.success, each.value))
        found.append(FieldSuccess(name, values, p_value, p_value < SIGNIFICANCE))
    return sorted(found, key=lambda field: (not _is_named(field.name, wanted), field.p_value))


def _is_named(name: str, wanted: str | None) -> bool:
    return name.lower() == (wanted or "").lower()


def _values(given: Sequence[object]) -> list[str]:
    texts = list(map(str, given))
    if len(set(texts)) <= MOST_VALUES:
        return texts
    try:
        numbers = list(map(float, texts))
    except ValueError:
        return texts
    if not all(map(math.isfinite, numbers)):
        return texts
    bounds = statistics.quantiles(numbers, n=4)
    quartiles = [bisect.bisect_left(bounds, number) for number in numbers]
    members = {q: [x for x, own in zip(numbers, quartiles, strict=True) if own == q] for q in set(quartiles)}
    names = {quartile: f"{min(own):g} to {max(own):g}" for quartile, own in members.items()}
    return [names[quartile] for quartile in quartiles]


def _g_test(groups: Sequence[Sequence[float]]) -> float:
    """The chance of such differences if every group had the same success, with Williams's correction."""
    from scipy.special import chdtrc, xlogy

    def log_likelihood(wins: float, count: int) -> float:
        return float(xlogy(wins, wins / count) + xlogy(count - wins, 1 - wins / count))

    wins, count = sum(map(sum, groups)), sum(map(len, groups))
    if len(groups) < 2 or not 0 < wins < count:
        return 1.0
    g = 2 * (sum(log_likelihood(sum(own), len(own)) for own in groups) - log_likelihood(wins, count))
    of_groups = count * sum(1 / len(own) for own in groups) - 1
    of_outcomes = count / wins + count / (count - wins) - 1
    correction = 1 + of_groups * of_outcomes / (6 * count * (len(groups) - 1))
    return float(chdtrc(len(groups) - 1, max(g, 0.0) / correction))
