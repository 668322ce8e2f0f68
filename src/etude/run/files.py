"""Writes that a crash leaves either whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.core.errors import RunError

PARTIAL = ".partial-"


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Write a file or a folder at the path given, which then becomes `target` in one rename."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{PARTIAL}{os.getpid()}-{target.name}")
    try:
        yield partial
        for file in partial.rglob("*") if partial.is_dir() else [partial]:
            if file.is_file():
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
        partial.replace(target)
    finally:
        _delete(partial)


def remove(path: Path) -> None:
    """A folder loses its name first, so that a half-deleted one is never taken for whole."""
    _delete(path.replace(path.with_name(PARTIAL + path.name.removeprefix(PARTIAL))))


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RunError(f"{path} is missing or damaged: {error}") from error


def append_line(path: Path, record: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSONL log. A last line that a crash cut short is left out."""
    if not path.exists():
        return []
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()]
    except ValueError as error:
        raise RunError(f"{path} is damaged: {error}") from error


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
