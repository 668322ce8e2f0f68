"""Finds the object behind `file.py:Name` or `module:Name`. Built-in parts come in the same way."""

import hashlib
import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.core.errors import UsageError, describe, suggest

FILE_MODULE_PREFIX = "_etude_file_"


@dataclass(frozen=True)
class _Loaded:
    source: bytes
    module: ModuleType
    files: list[Path]


_loaded: dict[Path, _Loaded] = {}


def source_file(reference: str) -> Path | None:
    """The file that a `file.py:Name` reference points to."""
    place = reference.rpartition(":")[0]
    return Path(place) if place.endswith(".py") else None


def load(reference: str, kind: str, built_in: Mapping[str, str] | None = None) -> Any:
    """The object that `reference` names. `kind` is the recipe key, for messages."""
    place, _, name = (built_in or {}).get(reference, reference).rpartition(":")
    if not place:
        hint = suggest(reference, built_in) + " " if built_in and not reference.endswith(".py") else ""
        raise UsageError(f"Unknown {kind} {reference!r}. {hint}Name your own as file.py:Name or module:Name.")
    try:
        module = _run_file(Path(place)).module if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise UsageError(f"Could not load the {kind} {reference!r}: {describe(error)}") from error
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{place} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def files_behind(path: Path) -> list[Path]:
    """A user's file, and the modules from its folder that have been imported with it."""
    return _run_file(path).files


def _run_file(path: Path) -> _Loaded:
    """Run a file once for each content, so that a notebook sees edits and two references share a module."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    path = path.resolve()
    source = path.read_bytes()
    if path in _loaded and _loaded[path].source == source:
        return _loaded[path]
    name = FILE_MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    _loaded[path] = _Loaded(source, module, [path, *_neighbours(path)])
    return _loaded[path]


def _neighbours(path: Path) -> list[Path]:
    found = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and name.partition(".")[0] != "etude":
            stem = path.parent.joinpath(*name.split("."))
            if Path(file) in (stem.with_suffix(".py"), stem / "__init__.py") and Path(file) != path:
                found.append(Path(file))
    return sorted(found)
