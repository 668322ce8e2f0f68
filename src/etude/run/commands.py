"""Training, evaluation and export, as the command and the Python interface both run them.

Each checks all that it can first, and only then imports torch.
"""

import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from etude.agents.settings import role_of
from etude.backends.ray import connected
from etude.core.errors import UsageError
from etude.data.episodes import read_episode_file
from etude.engine.settings import ModelSettings
from etude.run import files, layers
from etude.run.evaluation import Evaluation, evaluate_policy
from etude.run.folder import RunFolder, by_step, check_unused
from etude.run.layers import Layer
from etude.run.planning import plan_training
from etude.run.progress import Progress
from etude.run.recipe import resolve
from etude.run.result import TrainResult
from etude.run.scale.launch import launched, spawned, under_launcher
from etude.run.scale.ray_train import train_on_ray
from etude.run.startup import (
    from_checkpoint,
    helpers_of,
    is_local,
    remember_replies,
    report_fallback,
    sampler_of,
    started,
)

if TYPE_CHECKING:
    from etude.engine.ranks import Ranks

_TRAINED_UNDER = {
    "choices": "pick among each observation's choices",
    "regex": "match a regular expression",
    "schema": "fit a JSON schema",
    "tools": "call tools under their schemas",
}


def run_training(recipe_name: str | Path | None, resume: Path | None, overrides: Layer) -> TrainResult:
    lead = partial(_train, recipe_name, resume, overrides)
    return under_launcher(lead) if launched() else lead(None)


def _train(
    recipe_name: str | Path | None, resume: Path | None, overrides: Layer, ranks: "Ranks | None"
) -> TrainResult:
    """`ranks` are those of a launcher."""
    with Progress() as progress, ExitStack() as stack:
        plan = plan_training(recipe_name, resume, overrides, progress.warn, stack)
        recipe, hardware = plan.recipe, plan.recipe.hardware
        if ranks and hardware.learners not in (1, ranks.size):
            raise UsageError(
                f"hardware.learners is {hardware.learners}, but {ranks.size} processes were started."
            )
        runner = stack.enter_context(started(recipe, plan.tasks, progress))
        if hardware.address and hardware.learners > 1 and not ranks:
            with connected(hardware.address) as ray:
                run = plan.open_folder(stack).path
                stack.close()  # The first learner takes the lock.
                train_on_ray(ray, recipe, run, run_training, progress.warn)
            return TrainResult.of(RunFolder(run))
        helpers = helpers_of(recipe, progress, stack)

        from etude.run.loop import Loop
        from etude.run.scale.assembly import assemble
        from etude.run.trainer import Trainer

        samplers = assemble(
            recipe, runner, ranks or stack.enter_context(spawned(hardware)), stack, progress.warn
        )
        trainer = Trainer(recipe, plan.tasks, runner, plan.material, helpers, samplers)
        plan.material.fit(trainer.engine)
        report_fallback(trainer.engine, progress)
        folder = plan.open_folder(stack)
        remember_replies(recipe, runner, helpers, folder.path / "replies.jsonl")
        return Loop(recipe, plan.tasks, runner, trainer, folder, progress).run()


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
                else (
                    stack.enter_context(
                        sampler_of(recipe.model, recipe.hardware, progress, recipe.players())
                    ),
                    None,
                )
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
    own = role_of("*", "own")
    speakers = sorted(
        file.stem[len(own) - 1 :] for file in saved.glob(f"{own}.safetensors") if "." not in file.stem
    )
    if merge and speakers:
        raise UsageError(
            f"Each of {', '.join(speakers)} has its own adapter, so they cannot be merged into one model."
        )
    notes = {
        "speakers": speakers,
        "image_size": model.image_size,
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

    with files.atomically(destination.resolve()) as staging:
        staging.mkdir()
        write_export(staging, model, saved, merge, notes)
    if constraint:
        Progress().say(
            f"This policy was trained to {_TRAINED_UNDER[constraint]}. Constrain decoding in the same way "
            "when you use it: its free text was not trained."
        )
    return destination
