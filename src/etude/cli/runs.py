"""The commands that use finished or running runs: view, diagnose, compare and serve."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from etude.cli.common import Checkpoint, Json, Settings, Traceback, show, working
from etude.utils.errors import UsageError
from etude.utils.keys import SERVE_TOKEN

if TYPE_CHECKING:
    from etude.view.sources import Sources

app = typer.Typer()
Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders of them.")]


@app.command()
def view(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Run folders, folders of them, or files of episodes or chats."),
    ],
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 0,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one HTML file instead.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    traceback: Traceback = False,
) -> None:
    """Look at runs in a browser: curves, failures, episodes and the credit of each turn."""
    screen = sys.stdout
    with working(traceback):
        from etude.report.progress import Progress
        from etude.view.document import REPORTS, report
        from etude.view.server import Viewer
        from etude.view.sources import Sources

        sources, warn = Sources(paths), Progress().warn
        if export and export.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--export is {export}, but must name an .html file.")
        if export:
            REPORTS.check(export)
        _tell_findings(sources, warn)
        if export:
            with REPORTS.replacing(export) as partial:
                partial.write_text(report(sources, warn), encoding="utf-8")
            print(f"Wrote {export}", file=screen)
            return
        with (
            Viewer(sources, port) as viewer,
            tempfile.TemporaryDirectory() as private,
            suppress(KeyboardInterrupt),
        ):
            print(viewer.url, file=screen, flush=True)
            if browser and screen.isatty():
                _open(viewer.url, Path(private))
            viewer.serve_forever()


@app.command()
def diagnose(
    source: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint or a file of episodes.")],
    by: Annotated[str | None, typer.Option(metavar="FIELD", help="Give success by this field.")] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="RUN", help="List the tasks at which it differs from this one.")
    ] = None,
    as_json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Say which tasks fail and why, from episodes that were kept."""
    with working(traceback):
        from etude.commands.diagnose import run_diagnosis
        from etude.report.diagnosis.summary import describe_diagnosis

        found = run_diagnosis(source, by, against)
    lines = [f"Success: {found.success:.1%} of {found.episodes} episodes", *describe_diagnosis(found)]
    show(asdict(found), "\n".join(lines), as_json)


@app.command()
def compare(
    runs: Runs,
    metric: Annotated[str, typer.Option(help="Such as reward, pass@4, f1 or a step's metric.")] = "success",
    baseline: Annotated[str | None, typer.Option(metavar="RUN", help="A run, or a row's label.")] = None,
    format: Annotated[
        Literal["text", "markdown", "latex", "csv"], typer.Option(help="Of the table.")
    ] = "text",
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw an .svg, .png or .pdf.")
    ] = None,
    as_json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Set runs against the first on the same held-out tasks. Runs that differ only by seed are one row."""
    with working(traceback):
        from etude.report.comparison import run_comparison
        from etude.view.comparison_plot import check_picture, plot_comparison
        from etude.view.comparison_table import FORMATS

        if plot:
            check_picture(plot)
        rows = run_comparison(runs, metric, baseline)
        if plot:
            plot_comparison(rows, plot)
    show(list(map(asdict, rows)), FORMATS[format](rows), as_json)


@app.command()
def serve(
    target: Annotated[str, typer.Argument(metavar="RUN_OR_MODEL")],
    settings: Settings = None,
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar=SERVE_TOKEN, help="Clients send it as their key. --record makes one up."),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the traffic to a .jsonl file.")
    ] = None,
    agent: Annotated[
        bool, typer.Option("--agent", help="Answer with the whole agent and its tools.")
    ] = False,
    checkpoint: Checkpoint = None,
    traceback: Traceback = False,
) -> None:
    """Serve a run or a model to OpenAI's and Anthropic's clients."""
    screen = sys.stdout
    with working(traceback):
        from etude.commands.serve.main import ServeSettings, run_serving
        from etude.config.raw import from_arguments

        where = ServeSettings(host=host, port=port, token=token, record=record, agent=agent)
        run_serving(
            target,
            checkpoint,
            from_arguments(settings or []),
            where,
            lambda url: print(url, file=screen, flush=True),
        )


def _tell_findings(sources: "Sources", warn: Callable[[str], None]) -> None:
    """Raises the first error if nothing can be read."""
    overviews = sources.overviews()
    if all(each.get("state") == "unreadable" for each in overviews):
        next(iter(sources.present().values())).overview()
    for each in overviews:
        if each.get("state") == "unreadable":
            warn(each["error"])
        for finding in each["findings"]:
            when = f", last at step {finding['last']}" if finding["count"] else ""
            warn(f"{each['name']}{when}: {finding['message']}")


def _open(url: str, private: Path) -> None:
    """Through a page in the `private` folder, since anyone can read a browser's command line.

    Without a display, the browser would be one that takes over the terminal.
    """
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        import threading
        import webbrowser

        page = private / "open.html"
        page.write_text(f'<meta http-equiv="refresh" content="0; url={url}">', encoding="utf-8")
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
