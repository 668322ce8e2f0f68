"""Training, evaluation and export, as the command and the Python interface both run them.

Each checks all that it can first, and only then imports torch.
"""

import statistics
from contextlib import ExitStack
from pathlib import Path

from etude.core.errors import UsageError
from etude.core.extras import installed
from etude.data.episodes import read_episode_file
from etude.data.tasks import require_training
from etude.engine.settings import ModelSettings
from etude.run import files, layers
from etude.run.evaluation import Evaluation, evaluate_policy
from etude.run.folder import RunFolder, by_step, check_unused, default_path
from etude.run.layers import Layer
from etude.run.material import Material
from etude.run.progress import Progress
from etude.run.recipe import resolve
from etude.run.result import TrainResult
from etude.run.resume import resumed_recipe
from etude.run.startup import (
    from_checkpoint,
    helpers_of,
    is_local,
    remember_replies,
    report_fallback,
    sampler_of,
    started,
)

_TRAINED_UNDER = {
    "choices": "pick among each observation's choices",
    "regex": "match a regular expression",
    "schema": "fit a JSON schema",
    "tools": "call tools under their schemas",
}


def run_training(recipe_name: str | Path | None, resume: Path | None, overrides: Layer) -> TrainResult:
    with Progress() as progress, ExitStack() as stack:
        folder = None
        if resume:
            if recipe_name:
                raise UsageError("A resumed run has its recipe already: give a recipe or a run, not both.")
            folder = RunFolder(resume)
            stack.enter_context(folder.locked())
            recipe, changes = resumed_recipe(folder, overrides, progress.warn)
            done = max(by_step(folder.checkpoints), default=0) - (recipe.total_steps - recipe.steps)
            if recipe.steps < done:
                raise UsageError(f"steps is {recipe.steps}, but the run has already done {done}.")
        else:
            recipe = resolve(layers.starting_point(recipe_name, overrides), overrides)
            recipe.to_layer()
            if recipe.out:
                check_unused(Path(recipe.out).expanduser())
        if not is_local(recipe.model):
            raise UsageError(
                f"{recipe.model.name} has no weights here to train. It can be used to eval and collect."
            )
        for sink in recipe.sinks:
            installed(sink, sink)
        tasks = require_training(recipe.tasks())
        material = Material(recipe, progress.warn)
        recipe = material.with_default_steps(recipe)
        if folder and folder.info.get("data") != material.fingerprint:
            raise UsageError(f"{recipe.data.name} has changed since {folder.path} was trained on it.")
        runner = stack.enter_context(started(recipe, tasks, progress))
        helpers = helpers_of(recipe, progress, stack)

        from etude.run.loop import Loop
        from etude.run.trainer import Trainer

        trainer = Trainer(recipe, tasks, runner, material, helpers)
        material.fit(trainer.engine)
        report_fallback(trainer.engine, progress)
        if folder:
            folder.amend_recipe(changes)
        else:
            path = Path(recipe.out).expanduser() if recipe.out else default_path(recipe)
            folder = RunFolder.create(
                path,
                recipe,
                {"state": "running", "step": 0, "tasks": tasks.fingerprint, "data": material.fingerprint},
            )
            stack.enter_context(folder.locked())
        remember_replies(recipe, runner, helpers, folder.path / "replies.jsonl")
        return Loop(recipe, tasks, runner, trainer, folder, progress).run()


def run_evaluation(target: str | Path, checkpoint: str | int | None, overrides: Layer) -> Evaluation:
    overrides = layers.for_playing(overrides)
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
        elif str(target) in layers.RECIPES or str(target).endswith(".toml"):
            base = layers.from_file(target)
        else:
            base = layers.merge(layers.starting_point(None, overrides), layers.of_export(Path(target)))
            overrides = layers.merge(overrides, {"model": str(target)})
        recipe = resolve(base, overrides)
        if not recipe.has_env:
            raise UsageError("There is no environment to evaluate in. Name one with env=NAME.")
        tasks, saved = recipe.tasks(), saved if is_local(recipe.model) else None
        if recipe.eval.chooses and not saved:
            raise UsageError(
                "eval.best_of and eval.candidates need a run's own model and its trained scorer."
            )
        with started(recipe, tasks, progress) as runner, ExitStack() as stack:
            sampler, engine = (
                from_checkpoint(recipe, saved, progress)
                if saved
                else (stack.enter_context(sampler_of(recipe.model, recipe.hardware, progress)), None)
            )
            step = files.read_json(saved / "state.json")["step"] if saved else None
            progress.activity("held-out tasks")
            result, _ = evaluate_policy(recipe, tasks, runner, sampler, step, progress.episodes, engine)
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
    bound = [turn.constraint for turn in turns if turn.constraint and turn.constraint.binds]
    kinds = ["choices" for turn in turns if turn.choices] + ["tools" if c.tools else c.kind for c in bound]
    constraint = statistics.mode(kinds) if kinds else None
    notes = {
        "base_model": model.name,
        "step": files.read_json(saved / "state.json")["step"],
        "env": layer["env"],
        "agent": layer["agent"],
        "template_args": model.template_args,
        "constraint": constraint,
        "choices": model.choices,
        "tools": next((each.tools for each in bound if each.tools), None),
    }

    from etude.run.exporting import write_export

    with files.atomically(destination.resolve()) as partial:
        partial.mkdir()
        write_export(partial, model, saved, merge, notes)
    if constraint:
        Progress().say(
            f"This policy was trained to {_TRAINED_UNDER[constraint]}. Constrain decoding in the same way "
            "when you use it: its free text was not trained."
        )
    return destination
