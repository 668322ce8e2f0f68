"""What all commands do alike: their output, errors and exit status."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from traceback import format_exception
from typing import Annotated

import typer

from etude.utils.credentials import masked
from etude.utils.errors import UsageError, describe
from etude.utils.keys import withheld
from etude.utils.text import printable

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
Traceback = Annotated[bool, typer.Option("--traceback", help="Show where an error came from.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
Checkpoint = Annotated[str | None, typer.Option(metavar="WHICH", help="latest, best or a step number.")]


def show(value: object, text: str, as_json: bool) -> None:
    result = json.dumps(value, default=str) if as_json else text
    try:
        print(result, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"{result}\nError: Could not write this to standard output: {error.strerror}.", file=sys.stderr)
        raise typer.Exit(1) from None


@contextmanager
def working(traceback: bool) -> Iterator[None]:
    """Keep standard output for the result, and turn an error into one message and an exit status."""
    try:
        with redirect_stdout(sys.stderr), withheld():
            yield
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    except Exception as error:
        if traceback:
            print(printable(masked("".join(format_exception(error)).rstrip())), file=sys.stderr)
        print(f"Error: {printable(describe(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
