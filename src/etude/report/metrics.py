"""The metrics of a step. A metric that has no value is null, never zero."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etude.core.episode import Episode, groups_of, tied, totals
from etude.core.policy import Tokens
from etude.credit.selection import entropy
from etude.utils.errors import RunError

if TYPE_CHECKING:
    from etude.engine.training.learner import UpdateReport


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return statistics.fmean(listed) if listed else None


def _means(mappings: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: total / len(mappings) for name, total in totals(mappings).items()}


def label_of(name: str) -> str:
    """A method's name as its steps record it: without the file of a user's."""
    return name.rpartition(":")[2]


def succeeded(episode: Episode) -> bool:
    return episode.success and not episode.failed


def upgraded_step(record: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 recorded the success of scored episodes alone."""
    if "success_of_scored" in record or not record["failed"]:
        return dict(record)
    return {**record, "success": (record["success"] or 0) * record["scored"] / record["episodes"]}


def outcomes(episodes: Sequence[Episode]) -> dict[str, Any]:
    """A fault is no success, and has no reward."""
    scored = [episode for episode in episodes if not episode.failed]
    return {
        "episodes": len(episodes),
        "scored": len(scored),
        "failed": len(episodes) - len(scored),
        "success": mean(map(succeeded, episodes)),
        "reward_mean": mean(episode.reward for episode in scored),
        "reward_parts": _means([episode.reward_parts for episode in scored]),
        "stats": _means([episode.stats for episode in scored]),
        "endings": dict(Counter(episode.ending for episode in episodes)),
        "error": next((episode.error for episode in episodes if episode.failed), None),
    }


def sampling_metrics(episodes: Sequence[Episode], demonstrated: Sequence[Tokens] = ()) -> dict[str, Any]:
    turns = [turn for episode in episodes for turn in episode.turns]
    tokens = [turn.reply.tokens for turn in turns if turn.reply.tokens]
    groups = groups_of(episodes)
    # Without groups to compare within, the batch as a whole is tied or not.
    compared = [group for group in groups if len(group) > 1] or [[e for group in groups for e in group]]
    return {
        "success_of_scored": mean(episode.success for group in groups for episode in group),
        "turns": len(turns),
        "tied_share": mean(tied(group) for group in compared if group),
        "truncated_share": mean(turn.reply.stop in ("length", "context") for turn in turns),
        "entropy": entropy(turns),
        "tokens_seen": sum(len(t.prompt_ids) + len(t.reply_ids) for t in (*tokens, *demonstrated)),
    }


def update_metrics(reports: Sequence[UpdateReport]) -> dict[str, Any]:
    every = [report for report in reports if not report.skipped]
    done, fits = [r for r in every if not r.of_critic], [r for r in every if r.of_critic]
    of_critics = {"critic_updates": len(fits), "critic_loss": mean(report.loss for report in fits)}
    names = dict.fromkeys(["kl", "gap", *(name for report in every for name in report.metrics)])
    return {
        "updates": len(done),
        "updates_empty": sum(report.skipped == "empty" for report in reports),
        "updates_nonfinite": sum(report.skipped == "nonfinite" for report in reports),
        "turns_trained": sum(report.turns for report in done),
        "loss": mean(report.loss for report in done),
        "grad_norm": mean(report.grad_norm or 0.0 for report in done),
        **{name: mean(value for report in every for value in report.metrics.get(name, ())) for name in names},
        **(of_critics if fits else {}),
    }


def own_metrics(
    given: Mapping[str, Any], reserved: Collection[str], holder: str = "ctx.metrics"
) -> dict[str, float | None]:
    """A method's or a callback's own, as JSON can hold them."""
    found: dict[str, float | None] = {}
    for name, value in given.items():
        if name in reserved:
            raise RunError(f"{holder} cannot have {name!r}, which is a metric of every step.")
        try:
            number = value if value is None or isinstance(value, int) else float(value)
        except (TypeError, ValueError):
            raise RunError(f"{holder}[{name!r}] must be a number, and is {value!r:.100}.") from None
        found[name] = number if number is None or math.isfinite(number) else None
    return found
