"""`etude train`: checks all that it can, and only then imports torch and builds the session."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from etude.backends.ray import connected
from etude.commands.prompts import note_prompts
from etude.config.raw import RawSettings
from etude.distributed.launch import launched, spawned, under_launcher
from etude.distributed.ray_train import train_on_ray
from etude.methods.own_loop import OWN_LOOP
from etude.report.progress import Progress
from etude.report.result import TrainResult
from etude.setup.plan import plan_training
from etude.setup.startup import (
    helpers_of,
    remember_replies,
    report_fallback,
    started,
)
from etude.store.run_folder import RunFolder
from etude.training.oom import explaining_memory
from etude.utils.errors import UsageError
from etude.utils.garbage import without_collection

if TYPE_CHECKING:
    from etude.engine.parallel.ranks import Ranks
    from etude.training.session import Session


Loop = Callable[["Session"], object]


def run_training(
    recipe_name: str | Path | None, resume: Path | None, overrides: RawSettings, loop: Loop | None = None
) -> TrainResult:
    lead = partial(_train, recipe_name, resume, overrides, loop)
    return under_launcher(lead) if launched() else lead(None)


@explaining_memory()
def _train(
    recipe_name: str | Path | None,
    resume: Path | None,
    overrides: RawSettings,
    loop: Loop | None,
    ranks: "Ranks | None",
) -> TrainResult:
    """`ranks` are those of a launcher."""
    with Progress() as progress, ExitStack() as stack:
        plan = plan_training(recipe_name, resume, overrides, progress.warn, stack, progress.say)
        recipe, hardware = plan.recipe, plan.recipe.hardware
        if recipe.method.name == OWN_LOOP and not loop:
            raise UsageError(
                "This run has a loop of its own. Resume it with etude.train_with(loop, resume=RUN)."
            )
        if ranks and hardware.learners not in (1, ranks.size):
            raise UsageError(
                f"hardware.learners is {hardware.learners}, but {ranks.size} processes were started."
            )
        runner = stack.enter_context(started(recipe, plan.tasks, progress, plan.stage_data))
        if hardware.address and hardware.learners > 1 and not ranks:
            with connected(hardware.address) as ray:
                run = plan.open_folder(stack).path
                stack.close()  # The first learner takes the lock.
                train_on_ray(ray, recipe, run, partial(run_training, loop=loop), progress.warn)
            return TrainResult.of(RunFolder(run))
        helpers = helpers_of(recipe, progress, stack)

        with without_collection():
            from etude.distributed.build import assemble
            from etude.engine.device.memory_estimate import require_room_to_train
            from etude.training.session import Session
            from etude.training.trainer import Trainer

        require_room_to_train(recipe.model, hardware, ranks.size if ranks else hardware.learners)
        ranks = ranks or stack.enter_context(spawned(hardware))
        samplers = assemble(recipe, runner, ranks, stack, progress.warn, plan.recorded_cache_gb)
        trainer = Trainer(recipe, plan.tasks, runner, plan.stage_data, helpers, samplers)
        plan.stage_data.fit(trainer.engine)
        report_fallback(trainer.engine, progress)
        folder = plan.open_folder(stack)
        remember_replies(recipe, runner, helpers, folder.path / "replies.jsonl")
        note_prompts(folder.path, recipe, plan.stage_data, trainer.engine.chat)
        return Session(recipe, plan.tasks, runner, trainer, folder, progress).run(loop)
