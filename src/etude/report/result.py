"""What a finished run reports."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Self

from etude.report.evaluation import Evaluation
from etude.store.run_folder import RunFolder

_SUMMED = ("episodes", "seconds", "seconds_sample", "seconds_learn", "tokens_seen", "tokens_computed")


@dataclass(frozen=True)
class StageResult:
    """The held-out metrics as a stage began and as it ended."""

    method: str
    before: Evaluation
    after: Evaluation


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """Counts and times are sums over the training steps. `random_success` is None for free text.

    Without an environment there is no `before` or `after`, and `stages` is empty. `validation` has the last
    `loss` and `accuracy` on held-out records. A run that ended before its steps did has `stopped_because`.
    """

    folder: Path
    steps: int
    episodes: int
    seconds: float
    seconds_sample: float
    seconds_learn: float
    tokens_seen: int
    tokens_computed: int
    before: Evaluation | None
    after: Evaluation | None
    stages: list[StageResult]
    random_success: float | None
    best_step: int | None
    stopped_because: str | None = None
    validation: dict[str, float | None] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        metrics, evaluations = folder.metrics(), folder.evaluations()
        return cls(
            folder=folder.path,
            steps=folder.info["step"],
            **{name: sum(step[name] for step in metrics) for name in _SUMMED},
            before=Evaluation.stored(evaluations[0]) if 0 in evaluations else None,
            after=Evaluation.stored(evaluations[max(evaluations)]) if evaluations else None,
            stages=_stages(folder),
            random_success=folder.info.get("random_success"),
            best_step=folder.best_step(),
            stopped_because=folder.info.get("stopped_because"),
            validation={
                name: step[f"validation_{name}"]
                for step in metrics
                if "validation_loss" in step
                for name in ("loss", "accuracy")
            },
        )


def _stages(folder: RunFolder) -> list[StageResult]:
    """Those that have been evaluated at both ends."""
    recipe, evaluations = folder.recipe(), folder.evaluations()
    stages = [*recipe.get("stages", []), {"name": recipe["method"]["name"], "steps": recipe["steps"]}]
    planned = accumulate((stage["steps"] for stage in stages), initial=0)
    ends = pairwise(
        min(step, folder.info["step"]) if folder.info.get("stopped_because") else step for step in planned
    )
    return [
        StageResult(stage["name"], Evaluation.stored(evaluations[start]), Evaluation.stored(evaluations[end]))
        for stage, (start, end) in zip(stages, ends, strict=True)
        if start < end and start in evaluations and end in evaluations
    ]
