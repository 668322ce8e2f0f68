"""Trains a recipe, and records a test of each stage's last checkpoint with what it cost."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import etude
from benchmarks.league.versions import commit
from etude.report.evaluation import Evaluation
from etude.store.run_folder import RunFolder

Row = dict[str, Any]


class Results:
    """A file with a line for each test. `figures` picks what the benchmark reports of one."""

    def __init__(self, file: Path, figures: Callable[[Evaluation], Row]) -> None:
        file.touch()
        self._file, self._figures, self._commit = file, figures, commit()

    def has(self, name: Row) -> bool:
        return any(name.items() <= json.loads(line).items() for line in self._file.read_text().splitlines())

    def add(self, name: Row, result: Evaluation, steps: Sequence[Row] = ()) -> None:
        """The costs are those of the training `steps` that led to the result."""
        result.require_scored()
        costs = {
            "demonstrations_played": sum(step["episodes_demonstrated"] for step in steps),
            "episodes": sum(step["episodes"] for step in steps),
            "tokens_computed": sum(step["tokens_computed"] for step in steps),
            "seconds": round(sum(step["seconds"] for step in steps)),
        }
        row = {**name, "split": result.split, "faults": result.failed, **self._figures(result), **costs}
        with self._file.open("a") as file:
            print(json.dumps({**row, "commit": self._commit}), file=file)

    def train_and_test(
        self, recipe: str, run: Path, name: Row, checkpoints: Mapping[str, int | None], settings: Row
    ) -> None:
        """A checkpoint is a step, or None for the last. A run resumes, and no test is played twice."""
        missing = {
            key: step for key, step in checkpoints.items() if not self.has({**name, "checkpoint": key})
        }
        if missing:
            etude.train(recipe, out=str(run), **settings)
        for key, step in missing.items():
            result = etude.evaluate(run, checkpoint=step)
            self.add({**name, "checkpoint": key}, result, RunFolder(run).metrics()[:step])
