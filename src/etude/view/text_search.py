"""Finding a text in what episodes saw and said, and never in the keys under which that is stored."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from etude.data.episodes.outlines import Parquet, read_columns
from etude.utils.errors import RunError
from etude.view.overview import file_stamp

MAX_INDEX_CHARACTERS = 2**28
_COLUMNS = [
    *(f"turns.list.element.{name}" for name in ("messages", "reply", "thought", "tool_calls")),
    *("steps.list.element.observation.text", "start.text", "error"),
]
_IN_JSON = ("messages", "tool_calls")
# Keys of a message whose values are not what anyone wrote.
_NOT_TEXT = ("role", "type", "id", "tool_call_id", "images", "image_url")


def rows_with(text: str, table: Parquet) -> list[int]:
    """In any letter case."""
    wanted, rows = text.lower(), read_columns(table, _COLUMNS).to_pylist()
    return [n for n, row in enumerate(rows) if any(wanted in each.lower() for each in _stored_texts(row))]


def _stored_texts(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _stored_texts(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _stored_texts(item, key)
    elif value:
        yield from _written([json.loads(value)]) if key in _IN_JSON else [value]


def _written(values: list[Any]) -> list[str]:
    """The texts in messages and calls."""
    found = []
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values += [item for key, item in value.items() if key not in _NOT_TEXT]
        elif isinstance(value, list):
            values += value
        elif value is not None:
            found.append(str(value))
    return found


class TextIndex:
    """Each table's distinct texts as one string, which tells at once whether `rows_with` could find any."""

    def __init__(self) -> None:
        self._texts: dict[Path, tuple[str, str]] = {}
        self._characters, self._lock = 0, threading.Lock()

    def may_hold(self, text: str, table: Parquet) -> bool:
        return not isinstance(table, Path) or text.lower() in self._texts_of(table)

    def fill(self, tables: Iterable[Parquet], stop: threading.Event) -> None:
        """Reads them before any search asks, for as long as there is room."""
        for table in tables:
            if stop.is_set() or self._characters > MAX_INDEX_CHARACTERS / 2:
                return
            with suppress(RunError, OSError, ValueError):  # A search will name it.
                self.may_hold("", table)

    def _texts_of(self, table: Path) -> str:
        now, (then, texts) = file_stamp(table), self._texts.get(table, ("", ""))
        if now != then:
            texts = "\0".join(_distinct_texts(read_columns(table, _COLUMNS))).lower()
            with self._lock:
                if self._characters + len(texts) <= MAX_INDEX_CHARACTERS:
                    self._texts[table] = now, texts
                    self._characters += len(texts)
        return texts


def _distinct_texts(table: pa.Table) -> list[str]:
    plain, in_json = list[pa.Array](), list[pa.Array]()
    for name, column in zip(table.column_names, table.columns, strict=True):
        for chunk in column.chunks:
            for key, leaf in _leaves(chunk, name):
                (in_json if key in _IN_JSON else plain).append(leaf)
    texts, messages = (pc.unique(pa.chunked_array(own, pa.string())).to_pylist() for own in (plain, in_json))
    return [*{*filter(None, texts), *_written(json.loads(f"[{','.join(filter(None, messages))}]"))}]


def _leaves(values: pa.Array, key: str) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(values, pa.StructArray):
        for n, field in enumerate(values.type):
            yield from _leaves(values.field(n), field.name)
    elif isinstance(values, pa.ListArray):
        yield from _leaves(values.values, key)
    else:
        yield key, values
