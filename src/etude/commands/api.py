"""Etude from a script or a notebook. Settings are the recipe's keys, nested or dotted."""

import os
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from etude.commands.agent import Agent, load_agent
from etude.commands.check import Report, run_check
from etude.commands.collect import Collection, run_collection
from etude.commands.diagnose import run_diagnosis
from etude.commands.evaluate import run_evaluation
from etude.commands.evaluate_records import run_record_evaluation
from etude.commands.export.main import ExportSettings, run_export
from etude.commands.sweep import cells, require_no_failure, run_grid
from etude.commands.train import Loop, run_training
from etude.config.raw import from_call
from etude.core.episode import Episode
from etude.core.policy import ACTOR
from etude.core.update import Role
from etude.data.episodes.files import read_episode_file
from etude.methods.own_loop import OWN_LOOP, OwnLoop
from etude.report.diagnosis.summary import Diagnosis
from etude.report.evaluation import Evaluation
from etude.report.progress import Progress, describe_result
from etude.report.record_scores import RecordScores
from etude.report.result import TrainResult
from etude.store.run_folder import RunFolder, by_step
from etude.utils.errors import UsageError

Place = str | PathLike[str]


def train(recipe: Place | None = None, *, resume: Place | None = None, **settings: Any) -> TrainResult:
    """Train, as `etude train` does: `train(env={"name": Guess, "max_turns": 4}, method="grpo", steps=20)`."""
    return _train(recipe, resume, settings, None)


def train_with(
    loop: Loop,
    recipe: Place | None = None,
    *,
    roles: Sequence[Role] = (Role(ACTOR),),
    resume: Place | None = None,
    **settings: Any,
) -> TrainResult:
    """Train with a loop of your own, which is given a `Session` and goes through its `steps()`.

    `roles` are all that will have weights. With several learners only the first runs the loop.
    """
    if any(key.partition(".")[0] == "method" for key in settings):
        raise UsageError("The loop takes the method's place, so train_with has no method settings.")
    declared = OwnLoop.parse({"name": OWN_LOOP, "declared_roles": roles}, "method").model_dump()
    return _train(recipe, resume, {**settings, "method": declared}, loop)


def sweep(
    grid: Mapping[str, Sequence[object]],
    recipe: Place | None = None,
    *,
    cell: int | None = None,
    **settings: Any,
) -> list[TrainResult]:
    """Train each combination, in one folder: `sweep({"method": ["grpo", "ppo"], "seed": [0, 1]})`.

    With `cell`, only the run of that number. If some fail, the others are trained before that is raised.
    """
    if not grid or any(
        isinstance(each, str) or not isinstance(each, Sequence) or not each for each in grid.values()
    ):
        raise UsageError("A grid has a list of values for each of its settings.")
    finished, failures = run_grid(
        None if recipe is None else Path(recipe), cells(from_call(settings), grid), cell
    )
    require_no_failure(failures, len(finished) + len(failures))
    return finished


def _train(
    recipe: Place | None, resume: Place | None, settings: dict[str, Any], loop: Loop | None
) -> TrainResult:
    name = None if recipe is None else Path(recipe)
    result = run_training(name, None if resume is None else Path(resume), from_call(settings), loop)
    progress = Progress()
    for line in describe_result(result).splitlines():
        progress.say(line)
    return result


def evaluate(run_or_model: Place, *, checkpoint: str | int | None = None, **settings: Any) -> Evaluation:
    """Play held-out tasks with a run's checkpoint (`latest`, `best` or a step) or with any model.

    The episodes are kept in the result's `file`, which `out` may name.
    """
    target = run_or_model if isinstance(run_or_model, str) else Path(run_or_model)
    return run_evaluation(target, checkpoint, from_call(settings))[0]


def diagnose(source: Place, *, by: str | None = None, against: Place | None = None) -> Diagnosis:
    """Which tasks fail and why, in a run's last evaluation, a checkpoint's, or a file of episodes.

    `by` names a field of the tasks, and `against` another such source.
    """
    return run_diagnosis(Path(source), by, None if against is None else Path(against))


def evaluate_records(
    run_or_model: Place, data: Place, *, checkpoint: str | int | None = None, **settings: Any
) -> RecordScores:
    """A run's or a model's loss and preference accuracy on the records of `data`."""
    return run_record_evaluation(os.fspath(run_or_model), checkpoint, from_call({"data": data, **settings}))


def collect_episodes(recipe: Place | None = None, **settings: Any) -> Collection:
    """Write episodes of training tasks to the file `out`. `model` may be an endpoint, or `expert`."""
    return run_collection(None if recipe is None else Path(recipe), from_call(settings))


def check(env: Any, **settings: Any) -> Report:
    """Find out whether an environment is fit to train on."""
    return run_check(from_call({"env": env, **settings}))


def export(
    run: Place,
    folder: Place,
    *,
    merge: bool = False,
    format: str = "transformers",
    precision: str | None = None,
    with_code: bool = False,
    converter: Place | None = None,
    checkpoint: str | int = "latest",
    **settings: Any,
) -> Path:
    """Write a run's actor as a PEFT adapter, with `merge` as a whole Transformers model, or as `gguf`.

    The options are those of `etude export`. If the base model has moved, `model` names the new place.
    """
    given = {"merge": merge, "format": format, "precision": precision, "with_code": with_code}
    options = ExportSettings.parse({**given, "converter": converter})
    return run_export(Path(run), Path(folder), options, checkpoint, from_call(settings))


def load(source: Place, *, checkpoint: str | int | None = None, **settings: Any) -> Agent:
    """The agent of a run, a checkpoint or an export, with its tools. It runs the code that they name."""
    return load_agent(Path(source), checkpoint, from_call(settings))


def read_episodes(run: Place, step: int | None = None) -> list[Episode]:
    """The training episodes of a run's step, or those in a file, with each turn's whole prompt rebuilt."""
    if step is None and not Path(run).is_dir():
        return read_episode_file(Path(run))
    tables = by_step(RunFolder(Path(run)).path / "episodes")
    if step is None or step not in tables:
        raise UsageError(f"{run} has no episodes for step {step}.")
    return read_episode_file(tables[step])
