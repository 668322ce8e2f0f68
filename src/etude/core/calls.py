"""Tool calls, and the text in which an environment receives one."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from etude.utils.text import clean_text

MAX_NESTING = 100


@dataclass(frozen=True)
class ToolCall:
    """`action` is the call as `env.step` takes it, and `ToolCall.parse` reads it back."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def action(self) -> str:
        return dump({"name": self.name, "arguments": self.arguments})

    @classmethod
    def parse(cls, action: str) -> Self | None:
        """None unless all of `action` is `{"name": ..., "arguments": {...}}`."""
        value = parse_json(action)
        if not isinstance(value, dict) or not isinstance(value.get("name"), str):
            return None
        arguments = value.get("arguments", {})
        fits = isinstance(arguments, dict) and value.keys() <= {"name", "arguments"}
        return cls(value["name"], arguments) if fits else None


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def parse_json(text: str) -> Any:
    """None if `text` is not JSON."""
    text = text.strip()
    try:
        value, end = read_json_at(text, 0)
    except ValueError:
        return None
    return value if end == len(text) else None


def json_in(text: str) -> Any:
    """The object in a reply, whatever stands around it."""
    return parse_json(text[text.find("{") : text.rfind("}") + 1])


def read_json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start`, and where it ends. What could not be stored again is a `ValueError`."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    source = text[start:end]
    if source.count("[") + source.count("{") > MAX_NESTING and too_deep(value):
        raise ValueError("nested too deeply")
    # Cleaning costs several times as much as parsing, and a file may hold a million calls.
    is_clean = (source.isascii() or source.isprintable()) and "\\u" not in source
    return value if is_clean else storable(value), end


def storable(value: object) -> Any:
    """As JSON holds it, less any half of a surrogate pair, which an escape can spell."""
    return json.loads(clean_text(dump(value), "JSON"))


def too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        if not (level := [item for items in inner for item in items]):
            return False
    return True


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a finite number")


_DECODER = json.JSONDecoder(
    parse_constant=_refuse,
    parse_float=lambda word: float(word) if math.isfinite(float(word)) else _refuse(word),
)
