"""Errors that carry a message for the user."""

import difflib
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path

from etude.utils.credentials import masked

MAX_MESSAGE = 4000


class EtudeError(Exception):
    """Something went wrong, and the message names the cause."""


class UsageError(EtudeError):
    """A setting, file or name is wrong. The command exits with 2."""


class RunError(EtudeError):
    """The work started and could not go on. The command exits with 1."""


class Stop(Exception):
    """A callback raises it to end the run after this step, with a last evaluation. Its text is the reason."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = sorted(known)
    near = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Known: {', '.join(names)}."


def require_known(name: str, known: Collection[str], refusal: str) -> None:
    """`refusal` is what comes before the name, such as `BabyAI has no level`."""
    if name not in known:
        raise UsageError(f"{refusal} {name!r}. {suggest(name, known)}")


def describe(error: BaseException) -> str:
    """The type, the message without credentials, and the innermost place outside this package."""
    if isinstance(error, EtudeError):
        return _shortened(str(error))
    package = Path(__file__).parent.parent
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(package) and not frame.filename.startswith("<frozen")
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {_shortened(str(error))}{place}"


def _shortened(message: str) -> str:
    """The cut comes last, since half of a key would not be recognised."""
    shown = masked(message[: 2 * MAX_MESSAGE])
    return f"{shown[:MAX_MESSAGE]}..." if max(len(shown), len(message)) > MAX_MESSAGE else shown
