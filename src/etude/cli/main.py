"""The `etude` command. Imports stay inside the commands, so that help and mistakes answer at once."""

import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import etude
from etude.cli import data, runs
from etude.cli.common import Checkpoint, Json, Settings, Traceback, show, working
from etude.core.errors import EtudeError, RunError, UsageError

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.add_typer(data.app, name="data")
app.add_typer(runs.app)

RecipeAndSettings = Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [KEY=VALUE]...")]
EnvName = Annotated[str, typer.Argument(metavar="ENV")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"etude {etude.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train language agents. `etude train` alone runs the quick start."""


@app.command()
def train(
    arguments: RecipeAndSettings = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Continue the run in this folder.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the recipe and the memory that it needs, and stop.")
    ] = False,
    as_json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Train an agent, from a built-in recipe, a TOML file or settings alone.

    For example: etude train env=guess.py:Guess env.max_turns=4 method=grpo steps=20

    Several values make a grid, which ends with a comparison: method=grpo,gigpo seed=0,1,2
    """
    with working(traceback):
        from etude.run.commands import run_training
        from etude.run.grid import combinations
        from etude.run.layers import from_arguments
        from etude.run.progress import describe_result
        from etude.run.scale.launch import is_follower

        recipe, settings = _recipe_first(arguments or [])
        grid = {} if resume else combinations(settings)
        if is_follower():  # The first learner speaks for all.
            for _ in range(0 if dry_run else len(grid) or 1):
                with suppress(EtudeError):
                    run_training(None, None, {})
            return
        if dry_run:
            from etude.run.dry_run import describe_dry_run, run_dry

            found = [run_dry(recipe, resume, from_arguments(each)) for each in grid.values() or [settings]]
            value, text = found if grid else found[0], "\n\n".join(map(describe_dry_run, found))
        elif not grid:
            result = run_training(recipe, resume, from_arguments(settings))
            value, text = asdict(result), describe_result(result)
    if grid and not dry_run:
        _train_grid(recipe, grid, as_json, traceback)
    else:
        show(value, text, as_json)


def _train_grid(recipe: str | None, grid: dict[str, list[str]], as_json: bool, traceback: bool) -> None:
    from etude.run.grid import run_grid

    with working(traceback):
        finished, failures = run_grid(recipe, grid)
    if finished:
        runs.compare(finished, None, as_json, traceback)
    if failures:
        with working(traceback=False):
            raise RunError("\n".join([f"{len(failures)} of {len(grid)} runs failed.", *failures]))


@app.command("eval")
def evaluate(
    target: Annotated[str, typer.Argument(metavar="RUN_OR_MODEL")],
    settings: Settings = None,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Measure a run, a model, an endpoint (MODEL@URL) or the expert on held-out tasks.

    For example: etude eval runs/my-run episodes=500 samples=5
    """
    with working(traceback):
        from etude.run.commands import run_evaluation
        from etude.run.layers import from_arguments
        from etude.run.progress import describe_evaluation

        if "=" in target and not Path(target).exists():
            raise UsageError("Name a run or a model first: etude eval RUN_OR_MODEL [KEY=VALUE]...")
        result = run_evaluation(target, checkpoint, from_arguments(settings or []))
    show(asdict(result), f"Held-out success: {describe_evaluation(result)}", as_json)


@app.command()
def collect(arguments: RecipeAndSettings = None, as_json: Json = False, traceback: Traceback = False) -> None:
    """Write episodes to a file, played by a model, an endpoint (MODEL@URL) or the expert.

    For example: etude collect env=sokoban model=expert episodes=200 out=sokoban.parquet
    """
    with working(traceback):
        from etude.core.text import printable
        from etude.run.collection import run_collection
        from etude.run.layers import from_arguments

        recipe, settings = _recipe_first(arguments or [])
        result = run_collection(recipe, from_arguments(settings))
    text = (
        f"Wrote {result.episodes} episodes to {result.file}. {result.success:.1%} of those scored succeeded."
    )
    text += f" {result.failed} failed: {printable(result.error or '')}" if result.failed else ""
    show(asdict(result), text, as_json)


@app.command()
def check(
    env: EnvName, settings: Settings = None, as_json: Json = False, traceback: Traceback = False
) -> None:
    """Find out whether an environment is fit to train on. Exits with 1 if it is not."""
    with working(traceback):
        from etude.core.text import printable
        from etude.run.checking import run_check

        report = run_check(_with_env(env, settings))
    lines = [f"{each.status:<6}{each.name:<17}{printable(each.detail)}" for each in report.findings]
    show(
        asdict(report),
        "\n".join([*lines, "Fit to train on." if report.fit else "Not fit to train on."]),
        as_json,
    )
    raise typer.Exit(0 if report.fit else 1)


@app.command()
def play(env: EnvName, settings: Settings = None, traceback: Traceback = False) -> None:
    """Be the agent for one episode. seed=N picks another task, and Ctrl-D leaves."""
    screen = sys.stdout
    with working(traceback):
        from etude.cli.play import play_in_terminal

        episode = play_in_terminal(_with_env(env, settings), screen)
    print(f"{'Success' if episode.success else 'No success'}: reward {episode.reward:g} ({episode.ending}).")


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, not an adapter.")] = False,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Write a run's model for plain Transformers and PEFT."""
    with working(traceback):
        etude.export(run, folder, merge=merge, checkpoint=checkpoint or "latest")
    show({"folder": folder}, f"Exported to {folder}", as_json)


@app.command("list")
def list_parts(
    kind: Annotated[str, typer.Argument(metavar="methods|envs|agents|recipes")], as_json: Json = False
) -> None:
    """List the built-in methods, environments, agents or recipes."""
    with working(traceback=False):
        from etude.run.catalogue import catalogue

        entries = catalogue(kind)
    show(entries, "\n".join("{name:<19}{summary}".format(**entry) for entry in entries), as_json)


def _recipe_first(arguments: list[str]) -> tuple[str | None, list[str]]:
    return (arguments[0], arguments[1:]) if arguments and "=" not in arguments[0] else (None, arguments)


def _with_env(env: str, settings: list[str] | None) -> dict[str, Any]:
    from etude.run.layers import from_arguments

    return from_arguments([env if "=" in env else f"env={env}", *(settings or [])])


def main() -> None:
    # A scheduler's polite request to stop saves the run, as Ctrl-C does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    app(prog_name="etude")
