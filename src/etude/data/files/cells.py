"""Lists and objects that a table holds as text: in JSON, or as pandas writes Python's and NumPy's."""

import ast
import re
import warnings
from typing import Any

from etude.core.calls import parse_json, too_deep

# Python's parser needs hundreds of bytes for each character.
MAX_CHARACTERS = 1_000_000
_TOKEN = re.compile(
    r"""\s*+(?:
      (?P<value>b?'(?:[^'\\\n]|\\.)*+' | b?"(?:[^"\\\n]|\\.)*+" | -?\d+\.?\d*(?:e[-+]?\d+)? | \.\.\.
        | None | True | False | nan)
    | (?P<wrapper>(?:array|list|np\.\w+)\()
    | (?P<note>,\s*+(?:dtype=[^()]*+|shape=\([\d, ]*+\))(?=[,)]))
    | (?P<opening>[\[{(]) | (?P<closing>[\]})]) | (?P<mark>[,:])
    )""",
    re.VERBOSE,
)


def value_in(cell: Any) -> Any:
    """The list or object that a text spells, or else the cell as it is. NumPy's `...` stays an Ellipsis."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    if (value := parse_json(cell)) is not None:
        return value
    if len(cell) > MAX_CHARACTERS:
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes that Python does not know.
            value = ast.literal_eval(_as_literal(cell.strip()))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return cell
    return value if isinstance(value, list | dict) and not too_deep(value) else cell


def is_repr(cell: str) -> bool:
    """Whether Python wrote it. JSON has other quotes, but around a text with an apostrophe."""
    value = parse_json(cell)
    return value is None or repr(value) == cell.strip()


def is_given(value: object) -> bool:
    """NaN is how pandas writes a missing value."""
    return value not in (None, "", []) and value == value


def _as_literal(text: str) -> str:
    """NumPy leaves out the commas, so Python would read `['a' 'b']` as one text."""
    pieces, at, after_value = [], 0, False
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            raise ValueError
        at, kind = token.end(), token.lastgroup
        if kind == "note":
            continue
        if after_value and kind in ("value", "wrapper", "opening"):
            pieces.append(",")
        written = token[0].lstrip()
        pieces.append("(" if kind == "wrapper" else "None" if written == "nan" else written)
        after_value = kind in ("value", "closing")
    return "".join(pieces)
