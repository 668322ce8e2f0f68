"""What a resume may change: how long and where a run goes on, but not what it learns from."""

from collections.abc import Callable
from pathlib import Path

from etude.config import raw
from etude.config.overrides import same_component
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.resolve import resolve
from etude.data.tasks.sources import Tasks
from etude.engine.model.hub import cached_snapshot
from etude.store import digests, models, snapshot
from etude.store.run_folder import RunFolder
from etude.utils.errors import UsageError

_MAY_CHANGE = (
    "steps",
    "sinks",
    "eval.every",
    "eval.by",
    "checkpoint.",
    "stop.",
    "callbacks.",
    "agent.isolate",
    "hardware.",
    "model.trust_remote_code",
    "env.timeout",
    "env.workers",
    "env.isolate",
    "env.replayable",
    "env.concurrency",
    "env.max_failed_steps",
    "env.url",
    "data.name",
    "data.max_gib",
)
_ANEW = "To go on with other settings or code, start a new run from this one's adapter or an export of it."


def resumed_recipe(
    folder: RunFolder, overrides: RawSettings, notice: Callable[[str], None]
) -> tuple[Recipe, RawSettings]:
    """The run's recipe under `overrides`, and the changes to record."""
    originals, with_copies = folder.info["originals"], folder.settings()
    base, copies = snapshot.with_originals(with_copies, originals), digests.texts_in(with_copies)
    recipe = resolve(base, overrides)
    if recipe.out is not None:
        raise UsageError("A resumed run stays in its folder, so out cannot be set.")
    settings, before = recipe.to_raw(), dict(raw.flatten(base))
    known = dict.fromkeys({*_same_files(folder, settings, copies), *_same_models(folder, recipe)}, "")
    old, new = digests.by_contents(base, known), digests.by_contents(settings, known)
    asked = {
        *overrides,
        *dict(raw.flatten(overrides)),
        *(["stages"] if raw.STAGE_CHANGES in overrides else []),
    }
    changes: RawSettings = {}
    for key, value in raw.flatten(settings):
        if key not in asked or before.get(key) == value or raw.holds_tasks(key):
            continue
        if key == "model.revision":  # It has been checked, and the commit is the better record.
            if key not in before:
                changes[key] = value
            continue
        # Without a record, as for a class typed at Python's prompt, there is only its name to go by.
        from_script = str(before.get(key)).startswith("__main__:")
        moved = old.get(key) == new[key] or (from_script and same_component(before[key], value))
        if not moved and not key.startswith(_MAY_CHANGE):
            raise UsageError(f"{key} cannot change when a run resumes. {_ANEW}")
        if not from_script:
            changes[key] = value
    stored = digests.texts_in(folder.recipe())
    changes = raw.map_texts(changes, lambda key, text: stored[key] if key in originals else text)
    if Path(before.get(models.ADAPTER, "")).is_dir():
        changes.pop(models.ADAPTER, None)  # The run has its own copy.
    if models.BASE in changes and (cached := cached_snapshot(recipe.model.name, recipe.model.revision)):
        changes["model.revision"] = cached.name
    return recipe, changes


def _same_files(folder: RunFolder, settings: RawSettings, copies: dict[str, str]) -> list[str]:
    """The settings that name what they named when the run began. Raises if any names something else."""
    digests.run_named_code(settings)
    recorded, texts = folder.contents(), digests.texts_in(settings)
    for key in sorted(recorded.keys() & texts.keys()):
        if file := digests.changed(recorded[key], key, texts[key]):
            own = key in folder.info["originals"] and copies[key] != texts[key]
            back = f"name the run's own copy, {copies[key]}" if own else "restore it"
            raise UsageError(
                f"{file} has changed, or is not what {folder.path} was trained with as its {key}. "
                f"To resume, {back}. {_ANEW}"
            )
    return list(digests.contents_of(settings, recorded))


def _same_models(folder: RunFolder, recipe: Recipe) -> list[str]:
    folder.check_model(recipe.model)
    recorded, named = folder.info.get("models", {}), models.models_in(recipe)
    for key in (recorded.keys() & named.keys()) - {models.BASE, models.ADAPTER}:
        if not models.is_same(recorded[key], named[key]):
            raise UsageError(
                f"{named[key]} is gone, or is not the model that {folder.path} had as its {key}: "
                f"{recorded[key]}. Name a folder that holds that one. {_ANEW}"
            )
    return [models.BASE, *recorded]


def check_same_recipe(folder: RunFolder, recipe: Recipe) -> RawSettings:
    """Whether the run is the one that `recipe` would begin. Returns the overrides that go on with it."""
    settings = recipe.to_raw()
    if recipe.data.name and "steps" not in recipe.model_fields_set:
        del settings["steps"]  # They follow from the data.
    dropped = dict(raw.flatten(folder.recipe())).keys() - dict(raw.flatten(settings)).keys()
    if key := min((k for k in dropped - {"model.revision"} if not k.startswith(_MAY_CHANGE)), default=None):
        raise UsageError(f"{key} cannot be left out when a run resumes.")
    if "max_tokens" not in recipe.agent.model_fields_set:
        del settings["agent"]["max_tokens"]  # It follows from the task, the data and the model.
    resumed_recipe(folder, settings, lambda notice: None)
    return settings


def check_same_tasks(folder: RunFolder, tasks: Tasks) -> None:
    if not tasks.matches(folder.info["tasks"]):
        raise UsageError(
            f"These are not the tasks that {folder.path} was trained on, so it cannot resume with them. "
            f"Start a new run, or name the run's own copy in {folder.path / snapshot.SOURCES}."
        )
