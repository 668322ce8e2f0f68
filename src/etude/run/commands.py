"""Training, evaluation and export, as the command and the Python interface both run them.

Each checks all that it can first, and only then imports torch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from etude.collect.runner import Runner
from etude.core.errors import UsageError
from etude.data.episodes import read_episode_file
from etude.data.tasks import ListedTasks, Tasks
from etude.engine.settings import ModelSettings
from etude.run import files, layers
from etude.run.evaluation import Evaluation, evaluate_policy
from etude.run.folder import RunFolder, by_step, check_unused, default_path
from etude.run.layers import Layer
from etude.run.progress import Progress
from etude.run.recipe import Recipe, resolve
from etude.run.result import TrainResult
from etude.run.resume import resumed_recipe

if TYPE_CHECKING:
    from etude.engine.engine import Engine

QUICK_START = "quickstart"
TASKS_TO_TRY = 5


def run_training(recipe_name: str | Path | None, resume: Path | None, overrides: Layer) -> TrainResult:
    with Progress() as progress, ExitStack() as stack:
        folder = None
        if resume:
            if recipe_name:
                raise UsageError("A resumed run has its recipe already: give a recipe or a run, not both.")
            folder = RunFolder(resume)
            stack.enter_context(folder.locked())
            recipe, changes = resumed_recipe(folder, overrides, progress.warn)
            if recipe.steps < (done := max(by_step(folder.checkpoints), default=0)):
                raise UsageError(f"steps is {recipe.steps}, but the run has already done {done}.")
        else:
            recipe = resolve(layers.from_file(recipe_name) if recipe_name else _default(overrides), overrides)
            recipe.to_layer()
            if recipe.out:
                check_unused(Path(recipe.out).expanduser())
        tasks = recipe.tasks()
        if isinstance(tasks, ListedTasks) and not tasks.train:
            raise UsageError("No task is left to train on. env.tasks needs some beside the held-out ones.")
        runner = stack.enter_context(_started(recipe, tasks, progress))

        from etude.run.loop import Loop
        from etude.run.trainer import Trainer

        trainer = Trainer(recipe, tasks, runner)
        _report_fallback(trainer.engine, progress)
        if folder:
            folder.amend_recipe(changes)
        else:
            path = Path(recipe.out).expanduser() if recipe.out else default_path(recipe)
            folder = RunFolder.create(
                path, recipe, {"state": "running", "step": 0, "tasks": tasks.fingerprint}
            )
            stack.enter_context(folder.locked())
        return Loop(recipe, tasks, runner, trainer, folder, progress).run()


def run_evaluation(target: str | Path, checkpoint: str | int | None, overrides: Layer) -> Evaluation:
    overrides = layers.merge({}, {"eval.episodes" if k == "episodes" else k: v for k, v in overrides.items()})
    with Progress() as progress:
        saved = None
        if Path(target, "run.json").is_file():
            folder = RunFolder(Path(target))
            saved, base = (
                folder.checkpoint("latest" if checkpoint is None else checkpoint),
                folder.layer(progress.warn),
            )
        elif checkpoint is not None:
            raise UsageError(f"Only a run has checkpoints, and {target} is not a run folder.")
        else:
            base = _default(overrides)
            if Path(target, "etude.json").is_file():
                notes = files.read_json(Path(target, "etude.json"))
                base = layers.merge(base, {"model.template_args": notes["template_args"]})
            overrides = layers.merge(overrides, {"model": str(target)})
        recipe = resolve(base, overrides)
        tasks = recipe.tasks()
        with _started(recipe, tasks, progress) as runner:
            from etude.engine.engine import Engine
            from etude.engine.sampler import LocalSampler
            from etude.engine.state import load_state

            engine = Engine(recipe.model, recipe.hardware)
            _report_fallback(engine, progress)
            if saved:
                load_state(saved, engine.roles)
            step = files.read_json(saved / "state.json")["step"] if saved else None
            progress.activity("held-out tasks")
            result, _ = evaluate_policy(recipe, tasks, runner, LocalSampler(engine), step, progress.episodes)
        result.require_scored()
        return result


def run_export(run: Path, destination: Path, merge: bool, checkpoint: str | int) -> Path:
    folder = RunFolder(run)
    saved = folder.checkpoint(checkpoint)
    check_unused(destination)
    layer = layers.from_file(run / "recipe.toml")
    model = ModelSettings.parse(layer["model"], "model")
    tables = list(by_step(run / "episodes").values())[-1:]
    turns = [turn for table in tables for episode in read_episode_file(table) for turn in episode.turns]
    constrained = any(turn.choices for turn in turns)
    notes = {
        "base_model": model.name,
        "step": files.read_json(saved / "state.json")["step"],
        "env": layer["env"],
        "agent": layer["agent"],
        "template_args": model.template_args,
        "constraint": "choices" if constrained else None,
    }

    from etude.run.exporting import write_export

    with files.atomically(destination.resolve()) as partial:
        partial.mkdir()
        write_export(partial, model, saved, merge, notes)
    if constrained:
        Progress().say(
            "This policy was trained to pick among each observation's choices. Constrain decoding to them "
            "when you use it: its free text was not trained."
        )
    return destination


def _default(overrides: Layer) -> Layer:
    """The quick start's prompt and limits suit its own environment only."""
    return {} if layers.get(overrides, "env", "name") else layers.from_file(QUICK_START)


@contextmanager
def _started(recipe: Recipe, tasks: Tasks, progress: Progress) -> Iterator[Runner]:
    if tasks.overlap:
        progress.warn(f"{tasks.overlap} held-out tasks are also training tasks, so held-out figures flatter.")
    with Runner(recipe.env, recipe.agent) as runner:
        runner.check(list(dict.fromkeys(tasks.held_out(TASKS_TO_TRY))))
        progress.activity("loading the model")
        yield runner


def _report_fallback(engine: "Engine", progress: Progress) -> None:
    if engine.fallback:
        how = "the plain path" if engine.path.name == "plain" else "a simpler form of the tree path"
        progress.warn(f"This model runs on {how}, which is slower, because {engine.fallback}.")
