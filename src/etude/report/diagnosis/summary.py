"""An evaluation's whole diagnosis, and the same as text for the terminal."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from etude.core.episode import Episode
from etude.data.episodes.outlines import Parquet, read_outcomes
from etude.report.diagnosis.by_task import by_task
from etude.report.diagnosis.differences import Differences, differences
from etude.report.diagnosis.failures import FailureGroup, failure_groups
from etude.report.diagnosis.fields import FieldSuccess, ValueSuccess, success_by_field
from etude.report.diagnosis.task_map import TaskMap, task_map
from etude.report.metrics import succeeded
from etude.utils.errors import RunError
from etude.utils.text import one_line

# The terminal shows at most this many of the fields that were not asked for, and of tasks in a list.
_FIELDS, _TASKS = 2, 3


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """`fields` has success by each field of the tasks that has few values, the most telling first,
    but after `by`, the one that was asked for.

    `failures` groups the episodes that did not succeed. `task_map` follows each task through a run's
    evaluations, if it has several. `differences` is against another evaluation, if one was given.
    """

    episodes: int
    success: float
    by: str | None
    fields: list[FieldSuccess]
    failures: list[FailureGroup]
    task_map: TaskMap | None
    differences: Differences | None


def diagnose(
    episodes: Sequence[Episode],
    by: str | None = None,
    evaluations: Mapping[int, Parquet] | None = None,
    against: Sequence[Episode] | None = None,
) -> Diagnosis:
    """`evaluations` are the run's, up to this one. The map leaves out those that are damaged."""
    readable = {}
    for step, file in (evaluations or {}).items():
        with suppress(RunError):
            readable[step] = read_outcomes(file)
    return Diagnosis(
        episodes=len(episodes),
        success=statistics.fmean(map(succeeded, episodes)) if episodes else 0.0,
        by=by,
        fields=success_by_field(list(by_task(episodes).values()), by),
        failures=failure_groups(episodes),
        task_map=task_map(readable) if len(readable) > 1 else None,
        differences=None if against is None else differences(episodes, against),
    )


def describe_diagnosis(diagnosis: Diagnosis) -> list[str]:
    asked = diagnosis.fields[:1] if diagnosis.by else []
    others = diagnosis.fields[len(asked) :]
    lines = []
    for field in asked + [field for field in others if field.separates][:_FIELDS]:
        telling = ", which separates failure from success" if field.separates else ""
        lines += [f"Success by {one_line(field.name)}{telling}", *_of_values(field.values)]
    if diagnosis.failures:
        lines += [f"{sum(group.count for group in diagnosis.failures)} episodes did not succeed"]
    for group in diagnosis.failures:
        lines += [
            f"{group.count:>6}  {group.title}",
            f"        Task {one_line(group.task, 120)}: {one_line(group.example, 500)}",
            f"        Try: {group.advice}",
        ]
    if diagnosis.task_map:
        lines += _of_map(diagnosis.task_map)
    if diagnosis.differences:
        lines += _of_differences(diagnosis.differences)
    return lines


def _of_values(values: Sequence[ValueSuccess]) -> Iterator[str]:
    names = [one_line(each.value, 60) or "(none)" for each in values]
    width = max(map(len, names))
    for name, each in zip(names, values, strict=True):
        low, high = each.success_interval
        yield f"  {name:<{width}}  {each.success:>6.1%} of {each.tasks} tasks ({low:.1%} to {high:.1%})"


def _of_map(found: TaskMap) -> Iterator[str]:
    yield f"Tasks over {len(found.steps)} evaluations, from step {found.steps[0]} to {found.steps[-1]}"
    for status, count in found.counts.items():
        named = [one_line(task.task, 120) for task in found.tasks if task.status == status][:_TASKS]
        yield f"{count:>6}  {status}: {', '.join(named)}{', …' if count > _TASKS else ''}"


def _of_differences(found: Differences) -> Iterator[str]:
    yield f"Of {found.paired_tasks} tasks in common, {found.better} went better and {found.worse} worse"
    for each in found.tasks[: min(found.worse, _TASKS)] + found.tasks[found.worse :][-_TASKS:]:
        yield f"  Task {one_line(each.task, 120)}, from turn {each.shared_turns + 1}"
        for name, side in (("this", each.ours), ("other", each.theirs)):
            reply = "(it had ended)" if side.reply is None else one_line(side.reply, 200)
            yield f"    {name:<5} {side.success:>4.0%}  {reply}"
