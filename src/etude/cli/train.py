"""`etude train`: one run, a grid of them, or a dry run."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from etude.cli import runs
from etude.cli.common import Json, Traceback, show, working
from etude.utils.errors import EtudeError, UsageError

RecipeAndSettings = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [KEY=VALUE]...")]


def recipe_first(arguments: list[str]) -> tuple[str | None, list[str]]:
    return (arguments[0], arguments[1:]) if arguments and "=" not in arguments[0] else (None, arguments)


def train(
    arguments: RecipeAndSettings = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Continue the run in this folder.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the recipe, its prompts and its memory, and stop.")
    ] = False,
    cell: Annotated[
        int | None, typer.Option(metavar="N", help="Train only this run of a grid, counted from 0.")
    ] = None,
    as_json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Train an agent, from a built-in recipe, a TOML file or settings alone.

    For example: etude train env=guess.py:Guess env.max_turns=4 method=grpo steps=20

    Several values make a grid, which ends with a comparison: method=grpo,gigpo seed=0,1,2
    """
    with working(traceback):
        from etude.commands.sweep import combinations
        from etude.commands.train import run_training
        from etude.config.raw import from_arguments
        from etude.distributed.launch import is_follower
        from etude.report.progress import describe_result

        recipe, settings = recipe_first(arguments or [])
        grid = {} if resume else combinations(settings, recipe)
        if cell is not None and not grid:
            raise UsageError("--cell picks one run of a grid, and no setting has several values.")
        if is_follower():  # The first learner speaks for all.
            for _ in range(0 if dry_run else 1 if cell is not None else len(grid) or 1):
                with suppress(EtudeError):
                    run_training(None, None, {})
            return
        if dry_run:
            from etude.commands.dry_run import describe_dry_run, run_dry

            found = [run_dry(recipe, resume, each) for each in grid.values() or [from_arguments(settings)]]
            value, text = found if grid else found[0], "\n\n".join(map(describe_dry_run, found))
        elif not grid:
            result = run_training(recipe, resume, from_arguments(settings))
            value, text = asdict(result), describe_result(result)
    if grid and not dry_run:
        _train_grid(recipe, grid, cell, as_json, traceback)
    else:
        show(value, text, as_json)


def _train_grid(
    recipe: str | None, grid: dict[str, dict[str, object]], cell: int | None, as_json: bool, traceback: bool
) -> None:
    from etude.commands.sweep import require_no_failure, run_grid

    with working(traceback):
        finished, failures = run_grid(recipe, grid, cell)
    if finished:
        runs.compare([result.folder for result in finished], as_json=as_json, traceback=traceback)
    with working(traceback=False):
        require_no_failure(failures, len(finished) + len(failures))
