"""Each held-out task's success from one evaluation to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from etude.core.episode import Episode
from etude.report.diagnosis.by_task import by_task

STATUSES = ("never solved", "rarely solved", "forgotten", "learned", "solved from the start")
# A task counts as solved where at least this share of its samples succeeded.
SOLVED_SHARE = 0.5


@dataclass(frozen=True)
class TaskHistory:
    """For each of the map's steps, the task's `success` and its first episode's place in `rows`."""

    task: str
    status: str
    success: list[float]
    rows: list[int]


@dataclass(frozen=True)
class TaskMap:
    """Of the tasks that every one of `steps` played. `counts` is by status."""

    steps: list[int]
    counts: dict[str, int]
    tasks: list[TaskHistory]


def task_map(evaluations: Mapping[int, Sequence[Episode]]) -> TaskMap:
    played = [by_task(episodes) for episodes in evaluations.values()]
    tasks = []
    for key in played[-1]:
        if all(key in each for each in played):
            success, rows = [each[key].success for each in played], [each[key].rows[0] for each in played]
            tasks.append(TaskHistory(played[-1][key].task.id, _status(success), success, rows))
    tasks.sort(key=lambda task: (STATUSES.index(task.status), task.success))
    counts = {status: sum(task.status == status for task in tasks) for status in STATUSES}
    return TaskMap(list(evaluations), {status: count for status, count in counts.items() if count}, tasks)


def _status(success: Sequence[float]) -> str:
    if success[-1] >= SOLVED_SHARE:
        return "solved from the start" if success[0] >= SOLVED_SHARE else "learned"
    if max(success) >= SOLVED_SHARE:
        return "forgotten"
    return "rarely solved" if max(success) else "never solved"
