"""Digests of the user's files that a recipe names, so that runs are told apart by contents, not paths."""

import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.config import raw
from etude.config.capture import words_of
from etude.config.raw import RawSettings
from etude.config.references import references_in, texts_holding
from etude.core.fields import Holds
from etude.utils.loading import files_behind, load, load_module, source_file

# For each setting, such as `env.tools.0`, the digests of what it names and of the modules which that imports.
Contents = dict[str, dict[str, str]]
ITSELF = "."
_CLASS, _FUNCTIONS = "<class>", "<functions>"
_SECTIONS = ("env.", "agent.", "method.", "stages.")


def digest(value: object) -> str:
    """Of a file, or of anything that JSON can hold."""
    if not isinstance(value, Path):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
    with value.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def mapped(settings: RawSettings, change: Callable[[str, str], Any]) -> dict[str, Any]:
    """The settings by dotted key, with each text but the tasks put through `change`. A command is words."""
    commands = texts_holding(settings, Holds.COMMAND, load_own=False)

    def by_words(key: str, text: str) -> Any:
        if key in commands and not files_behind(text) and len(words := words_of(text)) > 1:
            return [change(f"{key}.{n}", word) for n, word in enumerate(words)]
        return text if raw.holds_tasks(key) else change(key, text)

    return dict(raw.flatten(raw.map_texts(settings, by_words)))


def texts_in(settings: RawSettings) -> dict[str, str]:
    texts: dict[str, str] = {}
    mapped(settings, texts.setdefault)
    return texts


def by_contents(settings: RawSettings, identities: Mapping[str, str]) -> dict[str, Any]:
    """The settings, with an identity in the place of each path that has one. A name after a colon stays."""

    def change(key: str, text: str) -> str:
        name = text.rpartition(":")[2] if ":" in text and not text.endswith(".py") else ""
        return f"{identities[key]}:{name if name.isidentifier() else ''}" if key in identities else text

    return mapped(settings, change)


def files_in(path: Path) -> Iterator[Path]:
    """The file itself, or those of a folder that are not hidden."""
    if path.is_file():
        yield path
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        yield from (
            file for name in names if not name.startswith(".") and (file := Path(folder, name)).is_file()
        )


def run_named_code(settings: RawSettings) -> None:
    """A file may find its modules by code of its own, so it must have run here and not just in a worker."""
    for reference in references_in(settings):
        if reference.kinds == {Holds.CODE} and (file := source_file(reference.value)):
            load_module(str(file), ".".join(reference.key.removesuffix(".name").split(".")[:2]))


def contents_of(settings: RawSettings, keys: Collection[str] | None = None) -> Contents:
    """Of the settings `keys`, or of all. Tasks, `data` and models have fingerprints of their own.

    A folder counts only where its field's type says that it is an input.
    """
    inputs = texts_holding(settings, Holds.FILE, Holds.PATH) if keys is None else keys
    texts = {key: text for key, text in _named(settings).items() if keys is None or key in keys}
    return {key: found for key, text in texts.items() if (found := _digests(key, text, key in inputs))}


def changed(recorded: Mapping[str, str], key: str, text: str) -> str | None:
    """What now differs from the record of that setting. What is gone is left to whoever loads it."""
    now = _digests(key, text, is_input=True)
    if _FUNCTIONS in recorded and now and not text.startswith("__main__:"):
        now |= _definition(load(text, key))
    if now and (not now.keys() & recorded.keys() or ITSELF in recorded.keys() - now.keys()):
        return text
    name = next((name for name in recorded if now.get(name, recorded[name]) != recorded[name]), None)
    return name and (text if name in (ITSELF, _CLASS, _FUNCTIONS) else str(files_behind(text)[name]))


class Outputs:
    """A file that a setting names may be a log or a database. It shows by changing while the run goes on."""

    def __init__(self, settings: RawSettings, recorded: Contents) -> None:
        inputs = texts_holding(settings, Holds.FILE)
        self._paths = {
            key: Path(text)
            for key, text in _named(settings).items()
            if key in recorded and key not in inputs and not files_behind(text)
        }
        self._times = {key: _times(path) for key, path in self._paths.items()}

    def written(self) -> set[str]:
        return {key for key, path in self._paths.items() if _times(path) != self._times[key]}


def _times(path: Path) -> list[tuple[int, int]]:
    with suppress(OSError):
        return sorted((status.st_mtime_ns, status.st_size) for status in map(os.stat, files_in(path)))
    return []


def _named(settings: RawSettings) -> dict[str, str]:
    return {key: text for key, text in texts_in(settings).items() if key.startswith(_SECTIONS)}


def _digests(key: str, text: str, is_input: bool) -> dict[str, str]:
    modules = list(files_behind(text).items())
    imported = {name: digest(file) for name, file in modules[1:]}
    if text.startswith("__main__:"):  # The rest of a script changes whenever its settings do.
        return _definition(load(text, key.partition(".")[0])) | imported
    if modules:
        return {ITSELF: digest(modules[0][1]), **imported}
    with suppress(OSError):
        if is_input and os.path.isdir(text):
            inside = {file.relative_to(text).as_posix(): digest(file) for file in files_in(Path(text))}
            return {ITSELF: digest(inside)}
        if set(text) & set("./") and os.path.isfile(text) and not _is_installed_program(text):
            return {ITSELF: digest(Path(text))}
    return {}


def _is_installed_program(file: str) -> bool:
    return os.path.dirname(file) in (*os.get_exec_path(), os.path.dirname(sys.executable))


def _definition(target: Any) -> dict[str, str]:
    """By its source, where Python has that: a notebook keeps a function's, but not a class's."""
    if getattr(target, "__name__", "") == "<lambda>":  # Its line holds other things too.
        code = target.__code__
        constants = [repr(each) for each in code.co_consts if isinstance(each, str | int | float)]
        return {_FUNCTIONS: digest([code.co_code.hex(), code.co_names, constants])}
    found = {}
    classes = [c for c in getattr(target, "__mro__", ()) if c.__module__ == target.__module__]
    members = [member for c in classes for member in vars(c).values()] if classes else [target]
    functions = [f for f in members if inspect.isfunction(f)]
    for name, parts in ((_FUNCTIONS, functions), (_CLASS, classes)):
        with suppress(OSError, TypeError):
            if parts:
                found[name] = digest([inspect.getsource(part).split() for part in parts])
    return found
