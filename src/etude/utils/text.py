"""Checks on text that arrives from environments and agents."""

import re
from collections.abc import Iterable, Mapping

# Control codes, line separators, overrides of direction, and what UTF-8 or XML cannot hold.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def clean_text(text: object, what: str) -> str:
    """The one policy for bad text: a lone surrogate, which no tokenizer or Parquet file holds, becomes ?."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
    if text.isascii():
        return text
    cleaned = text.encode("utf-8", "replace").decode()
    return text if type(text) is str and cleaned == text else cleaned


def clean_choices(choices: Iterable[str] | None) -> tuple[str, ...] | None:
    """The distinct choices in order. None, like an empty list, means free text."""
    if choices is None:
        return None
    if isinstance(choices, str):
        raise TypeError("choices must be a list of strings, not one string")
    # A set's order changes from process to process, which would make runs unrepeatable.
    ordered = sorted(choices) if isinstance(choices, set | frozenset) else choices
    return tuple(dict.fromkeys(clean_text(choice, "a choice") for choice in ordered)) or None


def printable(text: str) -> str:
    """One message for the terminal. Its further lines are marked, so that none can pass for another."""
    return printable_lines(text).replace("\n", "\n  | ")


def printable_lines(text: str) -> str:
    """Text that is shown as a page of its own. It cannot steer the terminal, or reorder what follows."""
    return _STEERING.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, most: int | None = None) -> str:
    """For a table's cell: printable, with single spaces, and of at most `most` characters."""
    line = " ".join(printable_lines(text).split())
    return line if most is None or len(line) <= most else f"{line[: most - 1]}…"


def any_of(texts: Iterable[str]) -> str:
    """A regular expression. llguidance refuses some of what `re.escape` writes."""
    return "|".join(re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", text) for text in texts)


def unfilled(template: str, fields: Mapping[str, object]) -> list[str]:
    """The names in braces that are not fields."""
    return [name for name in re.findall(r"\{(\w+)\}", template) if name not in fields]


def fill(template: str, fields: Mapping[str, object]) -> str:
    """Put each field in place of its `{name}`. Other braces stay, and values are not read for names."""
    return re.sub(r"\{([^{}]+)\}", lambda m: str(fields[m[1]]) if m[1] in fields else m[0], template)
