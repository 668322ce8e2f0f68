"""What several layouts write alike."""

import ast
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from etude.core.calls import parse_json, storable
from etude.core.constraint import Tool
from etude.data.chats.transcript import Unreadable
from etude.utils.text import clean_text

RawRecord = Mapping[str, Any]
_LONGEST_LITERAL = 2**20
_JSON_WORDS = {"true": True, "false": False, "null": None}


@dataclass(slots=True)
class Reading:
    """What the messages of one record share. A `padded` record is from Parquet, or was made from it.

    `blocks` gathers the kinds of block that were not read, and `keys` the other keys with their values.
    """

    padded: bool = False
    tools: tuple[Tool, ...] = ()
    blocks: list[str] = field(default_factory=list)
    keys: list[tuple[str, Any]] = field(default_factory=list)


def decoded(value: object, what: str) -> Any:
    """Columns often hold JSON as a string."""
    if not isinstance(value, str):
        return value
    if (parsed := parse_json(value)) is None:
        raise Unreadable(f"its {what} is not valid JSON: {value!r:.80}")
    return parsed


def literal(text: str) -> object:
    """JSON, or the same as Python prints it. Nothing in it is run."""
    if (value := parse_json(text)) is not None:
        return value
    try:
        if len(text) <= _LONGEST_LITERAL:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text.strip(), mode="eval")
            return storable(ast.literal_eval(_JsonWords().visit(tree)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
        pass
    raise Unreadable(f"{text.strip()!r:.80} is not valid JSON")


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def key_in(record: RawRecord, spellings: Iterable[str]) -> str | None:
    for key in spellings:
        if record.get(key) is not None:
            return key
    return None


def id_in(record: RawRecord, *spellings: str) -> str | None:
    key = key_in(record, spellings)
    return clean_text(str(record[key]), "an id") if key else None


def reward_in(record: RawRecord) -> float | None:
    if (reward := record.get("reward")) is None:
        return None
    if isinstance(reward, str) and isinstance(number := parse_json(reward), int | float):
        reward = number
    if not (isinstance(reward, int | float) and abs(reward) < 1e300):
        raise Unreadable(f"its reward is {reward!r:.40}, not a finite number")
    return float(reward)


def flag(value: object, what: str) -> bool:
    """Text such as "false" would count as true, so it is read for what it says."""
    if isinstance(value, bool):
        return value
    known = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    if str(value).lower() not in known:
        raise Unreadable(f"its {what} is {value!r:.40}, not true or false")
    return known[str(value).lower()]
