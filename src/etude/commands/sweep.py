"""`etude train method=a,b seed=0,1`: a run for each combination, in one folder."""

import gc
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from etude.commands.train import run_training
from etude.config import raw
from etude.config.raw import RawSettings
from etude.config.recipe import Recipe
from etude.config.resolve import resolve
from etude.core.settings import Typed
from etude.report.progress import Progress
from etude.report.result import TrainResult
from etude.store.resume_rules import check_same_recipe
from etude.store.run_folder import RUNS, RunFolder, check_unused, starting_settings
from etude.utils.errors import EtudeError, RunError, UsageError, describe

MAX_RUNS = 256
_NAMES = ("model", "env", "agent", "method")
_NUMERIC = ("method.", "model.", "env.", "agent.", "stages.", "optim.", "stop.")


def combinations(arguments: Sequence[str], recipe_name: str | None = None) -> dict[str, RawSettings]:
    """The overrides of each run, by a name for its folder. Empty if no setting has several values."""
    given = {key: value for key, _, value in (argument.partition("=") for argument in arguments)}
    values = {key: list(dict.fromkeys(_values_of(key, value))) for key, value in given.items()}
    first = [f"{key}={each[0]}" for key, each in values.items()]
    varied = {
        key: each for key, each in values.items() if len(each) > 1 and _takes_one(key, first, recipe_name)
    }
    if not varied:
        return {}
    fixed = [argument for argument in arguments if argument.partition("=")[0] not in varied]
    return cells(raw.from_arguments(fixed), {key: list(map(Typed, each)) for key, each in varied.items()})


def cells(fixed: RawSettings, varied: Mapping[str, Sequence[object]]) -> dict[str, RawSettings]:
    if math.prod(map(len, varied.values())) > MAX_RUNS:
        raise UsageError(f"That grid has more than {MAX_RUNS} runs.")
    runs: dict[str, RawSettings] = {}
    for values in itertools.product(*varied.values()):
        chosen = dict(zip(varied, values, strict=True))
        words = (f"{key}={getattr(value, '__name__', value)}" for key, value in chosen.items())
        name = "-".join(re.sub(r"[^\w.]+", "_", each.removeprefix("method="))[-60:] for each in words)
        runs[f"{name}-{len(runs)}" if name in runs else name] = raw.merge(fixed, raw.from_call(chosen))
    return runs


def _values_of(key: str, value: str) -> list[str]:
    """Elsewhere a comma is part of a text or a list."""
    parts = value.split(",")
    if key.removesuffix(".name") in _NAMES or key == "method.critic":
        place = value.partition(":")[0]
        return [value] if "," in place and os.path.exists(place) else parts
    numeric = key in ("seed", "steps") or key.startswith(_NUMERIC)
    plain = all(re.fullmatch(r"[-+\d.e]+|true|false|all", part) for part in parts)
    return parts if numeric and plain else [value]


def _takes_one(key: str, first: Sequence[str], recipe_name: str | None) -> bool:
    """A parameter of an environment or an agent may be a text, of which the commas are then part."""
    section, _, name = key.partition(".")
    if section not in ("env", "agent") or name in ("", "name", "max_turns", "turns"):
        return True
    try:
        overrides = raw.from_arguments(first)
        recipe = resolve(starting_settings(recipe_name, overrides), overrides)
    except UsageError:
        return False
    return isinstance(getattr(getattr(recipe, section), name, None), int | float)


def run_grid(
    recipe_name: str | Path | None, planned: dict[str, RawSettings], cell: int | None = None
) -> tuple[list[TrainResult], list[str]]:
    """The runs that finished, and what went wrong with the others. Runs that are there already go on.

    With `cell`, only the run of that number is trained.
    """
    recipes = [
        resolve(starting_settings(recipe_name, overrides), overrides) for overrides in planned.values()
    ]
    if not all(recipe.has_env for recipe in recipes):
        raise UsageError("A grid ends with a comparison on held-out tasks, so it needs env=NAME.")
    if cell is not None and not (recipes[0].out and 0 <= cell < len(planned)):
        raise UsageError(f"A cell needs the grid's folder as out, and a number from 0 to {len(planned) - 1}.")
    home = Path(recipes[0].out or RUNS / f"grid-{datetime.now():%Y%m%d-%H%M%S}").expanduser()
    if (home / "run.json").exists() or home.is_file():
        check_unused(home)
    _check_begun(home, dict(zip(planned, recipes, strict=True)))
    finished, failures, progress = [], [], Progress()
    for number, (name, overrides) in enumerate(planned.items()):
        if cell not in (None, number):
            continue
        progress.say(f"Run {number + 1} of {len(planned)}: {name}", "bold")
        try:
            finished.append(run_training(recipe_name, None, {**overrides, "out": str(home / name)}))
            RunFolder(home / name).note(cell=number)
        except EtudeError as error:
            failures.append(f"{name}: {describe(error)}")
            progress.warn(failures[-1])
        except KeyboardInterrupt:
            progress.say(f"To go on with the whole grid, give the same command with out={home}")
            raise
        gc.collect()
    return finished, failures


def require_no_failure(failures: Sequence[str], runs: int) -> None:
    if failures:
        raise RunError("\n".join([f"{len(failures)} of {runs} runs failed.", *failures]))


def _check_begun(home: Path, recipes: dict[str, Recipe]) -> None:
    """If a run that is there already is another experiment, nothing is trained."""
    for name, recipe in recipes.items():
        if (home / name / "run.json").is_file():
            try:
                check_same_recipe(RunFolder(home / name), recipe)
            except RunError:
                continue  # It is damaged, and fails in its turn.
            except UsageError as error:
                raise UsageError(
                    f"{home / name} is not the run that this grid asks for, so choose another out. {error}"
                ) from None
