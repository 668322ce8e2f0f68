"""Trains a recipe, and records a test of each stage's last checkpoint with what it cost."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import etude
from benchmarks.league.records import Row
from benchmarks.league.versions import commit
from etude.report.evaluation import Evaluation
from etude.report.metrics import succeeded
from etude.report.stats import paired_difference
from etude.store.run_folder import RunFolder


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
        self,
        recipe: str,
        run: Path,
        name: Row,
        checkpoints: Mapping[str, int | None],
        settings: Row,
        split: str | None = None,
    ) -> None:
        """A checkpoint is a step, or None for the last. A run resumes, and is tested once under each `name`.

        Each row but the first has its `gain` on the checkpoint before, with the bounds of a 95% interval.
        """
        if self.has({**name, "checkpoint": list(checkpoints)[-1]}):
            return
        etude.train(recipe, out=str(run), **settings)
        tested: Row = {"eval.split": split} if split else {}
        tests = [etude.evaluate(run, checkpoint=step, **tested) for step in checkpoints.values()]
        gains = [{}, *({"gain": _gain(before, after)} for before, after in pairwise(tests))]
        for (key, step), result, gain in zip(checkpoints.items(), tests, gains, strict=True):
            if not self.has({**name, "checkpoint": key}):
                self.add({**name, "checkpoint": key, **gain}, result, RunFolder(run).metrics()[:step])


def _gain(before: Evaluation, after: Evaluation) -> list[float]:
    earlier, later = (
        [float(succeeded(episode)) for episode in etude.read_episodes(result.file)]
        for result in (before, after)
    )
    return [round(each, 4) for each in paired_difference([later], [earlier])]
