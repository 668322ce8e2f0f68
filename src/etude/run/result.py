"""What a finished run reports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from etude.run.evaluation import Evaluation
from etude.run.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """`episodes` and `seconds` are for the training steps. `random_success` is None for free text."""

    folder: Path
    steps: int
    episodes: int
    seconds: float
    before: Evaluation
    after: Evaluation
    random_success: float | None
    best_step: int | None

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        metrics, evaluations = folder.metrics(), folder.evaluations()
        return cls(
            folder=folder.path,
            steps=len(metrics),
            episodes=sum(step["episodes"] for step in metrics),
            seconds=sum(step["seconds"] for step in metrics),
            before=Evaluation(**evaluations[0]),
            after=Evaluation(**evaluations[max(evaluations)]),
            random_success=folder.info.get("random_success"),
            best_step=folder.best_step(),
        )
