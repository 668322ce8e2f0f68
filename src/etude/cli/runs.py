"""The commands that use finished or running runs: view, compare and serve."""

import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from etude.cli.common import Checkpoint, Json, Settings, Traceback, show, working
from etude.utils.errors import UsageError
from etude.utils.keys import SERVE_TOKEN

app = typer.Typer()
Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders of them.")]


@app.command()
def view(
    runs: Runs,
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 0,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one HTML file instead.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    traceback: Traceback = False,
) -> None:
    """Look at runs in a browser: curves, findings, episodes and the credit of each turn."""
    screen = sys.stdout
    with working(traceback):
        from etude.store.run_folder import run_folders
        from etude.view.document import REPORTS, report
        from etude.view.overview import overview
        from etude.view.server import Viewer

        paths = [folder.path for folder in run_folders(runs)]
        if export and export.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--export is {export}, but must name an .html file.")
        if export:
            REPORTS.check(export)
            _tell_findings(map(overview, paths))
            with REPORTS.replacing(export) as partial:
                partial.write_text(report(paths), encoding="utf-8")
            print(f"Wrote {export}", file=screen)
            return
        with (
            Viewer(paths, port) as viewer,
            tempfile.TemporaryDirectory() as private,
            suppress(KeyboardInterrupt),
        ):
            _tell_findings(viewer.overviews())
            print(viewer.url, file=screen, flush=True)
            if browser and screen.isatty():
                _open(viewer.url, Path(private))
            viewer.serve_forever()


@app.command()
def compare(
    runs: Runs,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw an .svg, .png or .pdf.")
    ] = None,
    as_json: Json = False,
    traceback: Traceback = False,
) -> None:
    """Set runs against the first on the same held-out tasks. Runs that differ only by seed are one row."""
    with working(traceback):
        from etude.report.comparison import run_comparison
        from etude.view.comparing import check_picture, describe_comparison, plot_comparison

        if plot:
            check_picture(plot)
        rows = run_comparison(runs)
        if plot:
            plot_comparison(rows, plot)
    show(list(map(asdict, rows)), describe_comparison(rows), as_json)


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


def _tell_findings(overviews: Iterable[dict[str, Any]]) -> None:
    from etude.report.progress import Progress

    for run in overviews:
        for finding in run["findings"]:
            Progress().warn(f"{run['name']}, last at step {finding['last']}: {finding['message']}")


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
