"""`etude eval`: a run's checkpoint, or any model, plays held-out tasks."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from etude.commands.overlap import count_trained
from etude.config import raw
from etude.config.held_out import tasks_of
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.references import TASK_KEYS
from etude.config.resolve import resolve
from etude.config.sections import parse_method
from etude.core.hints import Hints
from etude.core.policy import Sampler
from etude.data.tasks.sources import Tasks, for_testing
from etude.report.diagnosis.summary import Diagnosis, diagnose
from etude.report.evaluation import Evaluation, evaluate_policy, tasks_to_play
from etude.report.progress import Progress
from etude.setup.agent_defaults import with_agent_defaults
from etude.setup.startup import from_checkpoint, is_local, sampler_of, started
from etude.store.kept_episodes import check_episode_file, kept_file, write_episode_file
from etude.store.run_folder import RunFolder, run_at, starting_settings, step_of
from etude.training.oom import explaining_memory
from etude.utils.errors import EtudeError, UsageError, describe


@explaining_memory()
def run_evaluation(
    target: str | Path, checkpoint: str | int | None, overrides: RawSettings
) -> tuple[Evaluation, Diagnosis]:
    overrides = raw.for_playing(overrides, also=("out",))
    named = overrides.pop("out", None)
    out = Path(str(named)).expanduser() if named else None
    if out:
        check_episode_file(out)
    with Progress() as progress, ExitStack() as stack:
        saved = None
        if folder := run_at(target, checkpoint):
            saved, base = (
                stack.enter_context(folder.reading(checkpoint)),
                folder.runnable_settings(progress.warn),
            )
        elif str(target) in raw.RECIPES or str(target).endswith(".toml"):
            base = starting_settings(target, overrides)
        else:
            base = raw.merge(raw.starting_point(None, overrides), raw.of_export(Path(target)))
            overrides = raw.merge(overrides, {"model": str(target)})
        stand_ins = _recorded_methods(folder, base) if folder and "method" not in overrides else {}
        recipe = resolve(base | stand_ins, overrides)
        if not recipe.has_env:
            raise UsageError("There is no environment to evaluate in. Name one with env=NAME.")
        saved = saved if is_local(recipe.model) else None
        if folder and saved:
            folder.check_model(recipe.model)
        recipe, tasks = _what_to_play(recipe, base, overrides, of_run=bool(folder))
        recipe = with_agent_defaults(recipe, tasks)
        held_out = tasks_to_play(recipe.eval, tasks)
        overlap = count_trained(tasks, held_out, folder, base, progress.warn) if folder and saved else 0
        if recipe.eval.chooses and not saved:
            raise UsageError(
                "eval.best_of and eval.candidates need a run's own model and its trained scorer."
            )
        runner = stack.enter_context(started(recipe, tasks, progress))
        step = step_of(saved) if saved else None
        sampler: Sampler | None
        if saved:
            sampler, engine = from_checkpoint(recipe, saved, progress)
        else:
            opened = sampler_of(recipe.model, recipe.hardware, progress, recipe.agent_roles())
            sampler, engine = stack.enter_context(opened), None
        progress.activity("held-out tasks")
        hints = Hints.saved_in(saved or Path(target))
        result, episodes = evaluate_policy(
            recipe, tasks, runner, sampler, step, progress.episodes, engine, hints
        )
        result.require_scored()
        settings = repr([result.setup, result.episodes, recipe.eval.samples])
        file = out or kept_file(folder.path if folder else None, result.split, step, settings)
        try:
            write_episode_file(file, episodes, step or 0, new=bool(out))
            result = replace(result, file=str(file))
        except (EtudeError, OSError) as error:
            progress.warn(f"The episodes were not kept. Name another place with out=FILE. {describe(error)}")
    return replace(result, overlap=overlap), diagnose(episodes, recipe.eval.by)


def _recorded_methods(folder: RunFolder, settings: RawSettings) -> RawSettings:
    """The run's stages and method, with the record in place of each whose code is not at hand."""
    if "methods" not in folder.info:
        return {}
    tables = [*settings.get("stages", []), settings["method"]]
    *stages, method = (
        table if _is_at_hand(table) else record
        for table, record in zip(tables, folder.info["methods"], strict=True)
    )
    return {"stages": stages, "method": method}


def _is_at_hand(table: RawSettings) -> bool:
    """A script's class may have been defined anew, with other roles."""
    try:
        method = parse_method({key: value for key, value in table.items() if key not in ("steps", "optim")})
    except UsageError:
        return False
    return not method.name.startswith("__main__:")


def _what_to_play(
    recipe: Recipe, base: RawSettings, overrides: RawSettings, of_run: bool
) -> tuple[Recipe, Tasks]:
    """By default a test set. A recipe's `eval.episodes` is about its own set: another is played whole."""
    new = {section for section, key in TASK_KEYS if raw.get(overrides, section, key) is not None}
    tasks = tasks_of(recipe.env, recipe.eval, trained_on=of_run and "env" not in new)
    own = raw.get(base, "eval", "split") or tasks.splits[0]
    tasks = tasks if recipe.eval.split else for_testing(tasks)
    if ((of_run and new) or tasks.split != own) and raw.get(overrides, "eval", "episodes") is None:
        recipe = recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"episodes": None})})
    return recipe, tasks
