"""Reads a table of records from JSONL, JSON, CSV, TSV or Parquet, as people save them."""

import codecs
import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from etude.core.errors import UsageError

MAX_FILE_BYTES = 2**30
MAX_NESTING = 100

# Where the record is in its file, for messages, and the record.
Record = tuple[str, Any]


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """UTF-8 with or without a byte order mark, UTF-16 or UTF-32. Other encodings are not guessed at."""
    _check_file(path, max_bytes)
    raw = path.read_bytes()
    encoding = json.detect_encoding(raw)
    try:
        return codecs.decode(raw, encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}, line {line}: this is not {encoding.upper()}. Save it as UTF-8.") from None


def read_records(path: Path) -> list[Record]:
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv, ".tsv": _csv}
    reader = {**readers, ".parquet": _parquet}.get(path.suffix.lower())
    if reader is None:
        raise UsageError(f"{path}: expected a .jsonl, .json, .csv, .tsv or .parquet file.")
    records = list(reader(path))
    for place, record in records:
        _check_nesting(place, record)
    return records


def _check_file(path: Path, max_bytes: int) -> None:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if path.stat().st_size > max_bytes:
        raise UsageError(f"{path} is over the limit of {max_bytes // 2**20} MiB.")


def _check_nesting(place: str, record: Any) -> None:
    level = [record]
    for _ in range(MAX_NESTING + 1):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        if not (level := [item for items in inner for item in items]):
            return
    raise UsageError(f"{place}: nested more than {MAX_NESTING} deep.")


def _json(path: Path) -> Iterator[Record]:
    """One list, or values one after another, whichever the file's name suggests."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    values: list[Record] = []
    end, line = 0, 1
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise UsageError(f"{path}, line {line}: nested more than {MAX_NESTING} deep.") from None
        values.append((f"{path}, line {line}", value))
        line += text.count("\n", start, end)
    if len(values) == 1 and isinstance(values[0][1], list):
        values = [(f"{path}, record {n}", value) for n, value in enumerate(values[0][1], 1)]
    yield from values


def _csv(path: Path) -> Iterator[Record]:
    text = read_text(path)
    first = next((line for line in text.split("\n") if line.strip()), "")
    hinted = first.lower().startswith("sep=") and len(first) == 5  # Excel's way to name the delimiter
    if path.suffix.lower() == ".tsv":
        delimiter = "\t"
    else:
        delimiter = (
            first[4] if hinted else max(",;\t|", key=lambda d: len(next(csv.reader([first], delimiter=d))))
        )
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)][hinted:]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: not valid CSV ({error}).") from None
    if not rows:
        return
    (header_line, cells), *rows = rows
    header = [cell.strip() for cell in cells]
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise UsageError(f"{path}, line {header_line}: two columns have the same name.")
    for line, row in rows:
        if row == cells:
            continue  # The header again, where files were joined.
        if any(cell.strip() and not (n < len(header) and header[n]) for n, cell in enumerate(row) if n):
            raise UsageError(
                f"{path}, line {line}: a value has no column name in line {header_line}. "
                "The first line must be the header, and a value with a delimiter in it needs quotes."
            )
        row += [""] * (len(header) - len(row))
        yield f"{path}, line {line}", {name: cell for name, cell in zip(header, row, strict=False) if name}


def _parquet(path: Path) -> Iterator[Record]:
    _check_file(path, MAX_FILE_BYTES)
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"{path}: not a Parquet file ({error}).") from None
    yield from ((f"{path}, row {n}", row) for n, row in enumerate(rows, 1))
