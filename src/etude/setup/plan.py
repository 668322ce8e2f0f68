"""All that can be settled about a run before a model loads."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from etude.config.held_out import describe_left_out, tasks_of
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.resolve import resolve
from etude.data.tasks.sources import Tasks, require_training
from etude.report.evaluation import tasks_to_play
from etude.setup.agent_defaults import with_agent_defaults
from etude.setup.stage_data import StageData
from etude.setup.startup import is_local
from etude.setup.unused import check_effects
from etude.store.resume_rules import check_same_recipe, check_same_tasks, resumed_recipe
from etude.store.run_folder import (
    RUNS,
    RunFolder,
    by_step,
    check_unused,
    claim_default_path,
    starting_settings,
)
from etude.utils import files
from etude.utils.errors import UsageError
from etude.utils.extras import installed


@dataclass(frozen=True)
class Plan:
    """A run that is `resumed` has `changes` to its recipe."""

    recipe: Recipe
    tasks: Tasks
    stage_data: StageData
    resumed: RunFolder | None
    changes: RawSettings

    @property
    def recorded_cache_gb(self) -> float | None:
        """Of a run that was last on a CPU. Before runs recorded it, it was 1."""
        had = self.resumed.info.get("hardware", {}) if self.resumed else {}
        return had.get("cache_gb", 1.0) if had.get("device") == "cpu" else None

    def open_folder(self, stack: ExitStack) -> RunFolder:
        """Nothing is written before this."""
        if self.resumed:
            self.resumed.amend_recipe(self.changes)
            return self.resumed
        path = Path(self.recipe.out).expanduser() if self.recipe.out else claim_default_path(self.recipe)
        info = {
            "state": "running",
            "step": 0,
            "tasks": self.tasks.fingerprint,
            "data": self.stage_data.fingerprint,
        }
        folder = RunFolder.create(path, self.recipe, info)
        stack.enter_context(folder.locked())
        return folder


def plan_training(
    recipe_name: str | Path | None,
    resume: Path | None,
    overrides: RawSettings,
    warn: Callable[[str], None],
    stack: ExitStack | None = None,
    say: Callable[[str], None] = lambda text: None,
) -> Plan:
    """With a `stack`, a resumed run stays locked for as long as that is open."""
    folder: RunFolder | None = None
    changes: RawSettings = {}
    if not resume and (begun := _begun(recipe_name, overrides)):
        recipe_name, (resume, overrides) = None, begun
    if resume:
        if recipe_name:
            raise UsageError("A resumed run has its recipe already: give a recipe or a run, not both.")
        folder = RunFolder(resume)
        if stack:
            stack.enter_context(folder.locked())
        folder.check_resumable()
        recipe, changes = resumed_recipe(folder, overrides, warn)
        done = max(by_step(folder.checkpoints), default=0) - (recipe.total_steps - recipe.steps)
        if recipe.steps < done:
            raise UsageError(f"steps is {recipe.steps}, but the run has already done {done}.")
    else:
        recipe = resolve(starting_settings(recipe_name, overrides), overrides)
        recipe.to_raw()
        check_effects(recipe, recipe_name, overrides)
        if recipe.out:
            check_unused(Path(recipe.out).expanduser())
        elif stack:
            files.check_writable(RUNS)
    if not is_local(recipe.model):
        raise UsageError(
            f"{recipe.model.name} has no weights here to train. It can be used to eval and collect."
        )
    recipe.callbacks.functions()
    for sink in recipe.sinks:
        installed(sink, sink)
    tasks = tasks_of(recipe.env, recipe.eval, trained_on=bool(folder))
    if folder:
        check_same_tasks(folder, tasks)
    require_training(tasks)
    tasks_to_play(recipe.eval, tasks)
    for line in describe_left_out(tasks):
        warn(line)
    stage_data = StageData(recipe, warn, tasks, say=say)
    if folder and not stage_data.matches(folder.info.get("data")):
        raise UsageError(
            f"{recipe.data.name} has changed since {folder.path} was trained on it, or the run was trained "
            "on held-out records of it, or an earlier version misread it (see the changelog)."
        )
    recipe = with_agent_defaults(recipe, tasks, stage_data)
    return Plan(stage_data.with_default_steps(recipe), tasks, stage_data, folder, changes)


def _begun(recipe_name: str | Path | None, overrides: RawSettings) -> tuple[Path, RawSettings] | None:
    """If the same command has begun a run in `out` before, that run and the overrides that go on with it."""
    base = starting_settings(recipe_name, overrides)
    out = overrides.get("out") or base.get("out")
    if not out or not (path := Path(str(out)).expanduser()).joinpath("run.json").is_file():
        return None
    recipe = resolve(base, overrides)
    try:
        return path, check_same_recipe(RunFolder(path), recipe)
    except UsageError as error:
        raise UsageError(
            f"{path} already holds a run, and not this one. Choose another out. {error}"
        ) from None
