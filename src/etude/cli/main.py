"""The `etude` command. Imports stay inside the commands, so that help and mistakes answer at once."""

import shlex
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import etude
from etude.cli import data, runs
from etude.cli.common import Checkpoint, Json, Settings, Traceback, show, working
from etude.cli.train import RecipeAndSettings, recipe_first, train
from etude.utils.errors import UsageError
from etude.utils.interrupts import stopping_on_signals

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(train)
app.add_typer(data.app, name="data")
app.add_typer(runs.app)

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

    It says why episodes failed, and keeps them in out=FILE, or else in the run's folder.

    With data=FILE it gives the loss and the preference accuracy on those records.
    """
    with working(traceback):
        from etude.commands.evaluate import run_evaluation
        from etude.commands.evaluate_records import run_record_evaluation
        from etude.config.raw import from_arguments
        from etude.report.diagnosis.summary import describe_diagnosis
        from etude.report.progress import describe_evaluation, describe_records
        from etude.utils.text import printable

        if "=" in target and not Path(target).exists():
            raise UsageError("Name a run or a model first: etude eval RUN_OR_MODEL [KEY=VALUE]...")
        if "data" in (overrides := from_arguments(settings or [])):
            scores = run_record_evaluation(target, checkpoint, overrides)
            value, lines = (
                asdict(scores),
                [f"{scores.records} records: {describe_records(scores.loss, scores.accuracy)}"],
            )
        else:
            result, diagnosis = run_evaluation(target, checkpoint, overrides)
            value = asdict(result)
            lines = [f"Held-out success: {describe_evaluation(result)}", *describe_diagnosis(diagnosis)]
            if result.file:
                lines.append(f"Read the episodes with: etude view {printable(shlex.quote(result.file))}")
    show(value, "\n".join(lines), as_json)


@app.command()
def collect(arguments: RecipeAndSettings = None, as_json: Json = False, traceback: Traceback = False) -> None:
    """Write episodes to a file, played by a model, an endpoint (MODEL@URL) or the expert.

    For example: etude collect env=sokoban model=expert episodes=200 out=sokoban.parquet
    """
    with working(traceback):
        from etude.commands.collect import run_collection
        from etude.config.raw import from_arguments
        from etude.utils.text import printable

        recipe, settings = recipe_first(arguments or [])
        result = run_collection(recipe, from_arguments(settings))
    text = f"Wrote {result.episodes} episodes to {result.file}. {result.success:.1%} succeeded."
    text += f" {result.failed} failed: {printable(result.error or '')}" if result.failed else ""
    show(asdict(result), text, as_json)


@app.command()
def check(
    env: EnvName, settings: Settings = None, as_json: Json = False, traceback: Traceback = False
) -> None:
    """Find out whether an environment, or a recipe file's, is fit to train on. Exits with 1 if it is not."""
    with working(traceback):
        from etude.commands.check import run_check
        from etude.config.raw import from_arguments
        from etude.utils.text import printable

        if env.endswith(".toml") and "=" not in env:
            report = run_check(from_arguments(settings or []), env)
        else:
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
    settings: Settings = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, not an adapter.")] = False,
    format: Annotated[
        str, typer.Option(help="transformers, or gguf for llama.cpp and Ollama.")
    ] = "transformers",
    precision: Annotated[
        str | None, typer.Option(help="Of a whole model: fp32, bf16, fp16, or in GGUF q8_0.")
    ] = None,
    with_code: Annotated[bool, typer.Option("--with-code", help="Add your modules, for etude.load.")] = False,
    converter: Annotated[
        Path | None, typer.Option(metavar="FILE", help="llama.cpp's convert_hf_to_gguf.py.")
    ] = None,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Write a run's model for use without Etude. If its base model has moved, add model=PLACE."""
    with working(traceback):
        from etude.config.raw import from_arguments

        options: dict[str, Any] = {"format": format, "precision": precision, "converter": converter}
        options |= {"merge": merge, "with_code": with_code, "checkpoint": checkpoint or "latest"}
        etude.export(run, folder, **from_arguments(settings or []) | options)
    show({"folder": folder}, f"Exported to {folder}", as_json)


@app.command()
def chat(
    target: Annotated[Path, typer.Argument(metavar="RUN_OR_EXPORT")],
    settings: Settings = None,
    checkpoint: Checkpoint = None,
    traceback: Traceback = False,
) -> None:
    """Ask a trained agent, which uses its tools. eval.temperature=0 makes it greedy."""
    screen = sys.stdout
    with working(traceback):
        from etude.cli.chat import chat_in_terminal
        from etude.commands.agent import load_agent
        from etude.config.raw import from_arguments

        with load_agent(target, checkpoint, from_arguments(settings or [])) as agent:
            chat_in_terminal(agent, screen)


@app.command("list")
def list_parts(
    kind: Annotated[str, typer.Argument(metavar="methods|envs|agents|recipes|settings")],
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None,
    as_json: Json = False,
) -> None:
    """List the built-in parts or the recipe's settings. With a name, show that one with its settings.

    For example: etude list methods grpo
    """
    with working(traceback=False):
        from etude.commands.registry import entries
        from etude.utils.text import printable_lines

        found = entries(kind, name)
    if name or kind == "settings":
        text = "\n\n".join(entry.in_full() for entry in found)
    else:
        text = "\n".join(entry.brief() for entry in found)
    show(found[0].as_json() if name else [entry.as_json() for entry in found], printable_lines(text), as_json)


def _with_env(env: str, settings: list[str] | None) -> dict[str, object]:
    from etude.config.raw import from_arguments

    return from_arguments([env if "=" in env else f"env={env}", *(settings or [])])


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with stopping_on_signals():
        app(prog_name="etude")
