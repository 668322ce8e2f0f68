"""The tasks at which two evaluations differ, and the turn at which their episodes part."""

from collections.abc import Sequence
from dataclasses import dataclass

from etude.core.episode import Episode
from etude.report.diagnosis.by_task import Samples, by_task
from etude.report.metrics import succeeded
from etude.utils.sequences import common_prefix


@dataclass(frozen=True)
class Side:
    """The task's `success`, and an episode that shows it. `reply` is None if it ended before they parted."""

    success: float
    row: int
    reply: str | None


@dataclass(frozen=True)
class Difference:
    """The two episodes have the same replies in their first `shared_turns` turns."""

    task: str
    shared_turns: int
    ours: Side
    theirs: Side


@dataclass(frozen=True)
class Differences:
    """Of the `paired_tasks` that both played, `tasks` has first those at which ours lost most."""

    paired_tasks: int
    better: int
    worse: int
    tasks: list[Difference]


def differences(ours: Sequence[Episode], theirs: Sequence[Episode]) -> Differences:
    others = by_task(theirs)
    pairs = [(own, others[key]) for key, own in by_task(ours).items() if key in others]
    found = [_difference(own, other) for own, other in pairs if own.success != other.success]
    found.sort(key=lambda each: each.ours.success - each.theirs.success)
    better = sum(each.ours.success > each.theirs.success for each in found)
    return Differences(len(pairs), better, len(found) - better, found)


def _difference(ours: Samples, theirs: Samples) -> Difference:
    """A success of the better side is set beside a failure of the other."""
    our_row, our_replies = _sample(ours, won=ours.success > theirs.success)
    their_row, their_replies = _sample(theirs, won=theirs.success > ours.success)
    shared = common_prefix(our_replies, their_replies)
    return Difference(
        ours.task.id,
        shared,
        Side(ours.success, our_row, next(iter(our_replies[shared:]), None)),
        Side(theirs.success, their_row, next(iter(their_replies[shared:]), None)),
    )


def _sample(samples: Samples, won: bool) -> tuple[int, list[str]]:
    place = [succeeded(episode) for episode in samples.episodes].index(won)
    return samples.rows[place], [turn.reply.written for turn in samples.episodes[place].turns]
