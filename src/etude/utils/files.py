"""Writes that a crash or a full disk leaves either whole or absent."""

import errno
import json
import os
import re
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.utils.errors import EtudeError, RunError, UsageError

PARTIAL = ".partial-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors and tokenizers raise no OSError, and give the number only in Rust's message.
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")


@contextmanager
def writing(target: Path | str) -> Iterator[None]:
    """A full disk becomes an error that names `target`."""
    try:
        yield
    except Exception as error:
        in_rust = _RUST_ERRNO.search(str(error))
        code = int(in_rust[1]) if in_rust else getattr(error, "errno", 0)
        if code not in _NO_ROOM or isinstance(error, EtudeError):
            raise
        name = re.sub(rf"{re.escape(PARTIAL)}\d+-", "", str(target))
        reason = os.strerror(code)
        raise RunError(f"Could not write {name}: {reason}. Make room on that disk first.") from error


def is_taken(path: Path) -> bool:
    """By anything but an empty folder."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def check_writable(path: Path) -> None:
    """Find out before the work whether its result could be kept."""
    home = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not home.is_dir():
        raise UsageError(f"{path} cannot be made, because part of that path is a file.")
    try:
        with writing(path), tempfile.TemporaryFile(dir=home, prefix=PARTIAL) as file:
            file.write(b"\n")
    except OSError as error:
        raise UsageError(f"{path} cannot be made in {home}: {error.strerror}.") from None


def check_new_file(file: Path) -> None:
    if file.exists():
        raise UsageError(f"{file} exists. Name another file.")
    check_writable(file)


@contextmanager
def atomically(target: Path, new: bool = False) -> Iterator[Path]:
    """Write a file or a folder at the path given, which then becomes `target` in one rename.

    It keeps the mode of what it replaces. With `new`, it replaces nothing that another command has put there.
    """
    partial = target.with_name(f"{PARTIAL}{secrets.randbits(32)}-{target.name}")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            for file in partial.rglob("*") if partial.is_dir() else [partial]:
                if file.is_file():
                    # Windows flushes only what is open for writing, and a copy may be read-only.
                    with file.open("r+b" if os.access(file, os.W_OK) else "rb") as handle:
                        os.fsync(handle.fileno())
            if new and is_taken(target):
                raise UsageError(f"Another command has written {target} meanwhile, and it is left as it is.")
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            delete(partial)


def remove(path: Path) -> None:
    """A folder loses its name first, so that a half-deleted one is never taken for whole."""
    delete(path.replace(path.with_name(PARTIAL + path.name.removeprefix(PARTIAL))))


def copy(original: Path, target: Path) -> None:
    """With its mode, which holds before the first byte is written."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    target.touch(0o600)
    shutil.copy(original, target)


def write_text(path: Path, text: str, private: bool = False) -> None:
    if private and path.exists():
        path.chmod(0o600)
    with atomically(path) as partial:
        partial.touch(0o600 if private else 0o666)
        partial.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _object(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RunError(f"{path} is missing or damaged: {error}") from error


def append_line(path: Path, record: dict[str, Any]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a log of steps. A last line that a crash cut short is left out."""
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        try:
            if line.strip():
                records.append(_object(line))
        except ValueError as error:
            raise RunError(f"{path}, line {number}, is damaged. Mend or delete that line.") from error
    return records


def _object(text: bytes) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("it is not a JSON object")
    return value


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def distinct_names(paths: Sequence[Path]) -> dict[Path, str]:
    """For each path, as few of its last parts as tell it from the others."""
    parts = {path: Path(os.path.abspath(path)).parts for path in paths}
    endings = Counter(own[-n:] for own in set(parts.values()) for n in range(1, len(own) + 1))
    return {
        path: "/".join(next((own[-n:] for n in range(1, len(own)) if endings[own[-n:]] == 1), own))
        for path, own in parts.items()
    }


def cache_folder() -> Path:
    """For what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "etude")
