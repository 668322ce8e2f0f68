"""Finds the object behind `file.py:Name` or `module:Name`. Built-in parts come in the same way."""

import hashlib
import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from etude.core.errors import UsageError, describe, suggest

FILE_MODULE_PREFIX = "_etude_file_"


@dataclass(frozen=True)
class _Loaded:
    source: bytes
    module: ModuleType


_loaded: dict[Path, _Loaded] = {}
_unnamed: dict[str, Any] = {}


def reference_to(target: Any) -> str:
    """A reference that loads `target`. For what cannot be imported, it holds in this process only."""
    module, name = getattr(target, "__module__", ""), getattr(target, "__name__", type(target).__name__)
    if getattr(sys.modules.get(module), name, None) is target:
        _unnamed.pop(f"{module}:{name}", None)
        return f"{sys.modules[module].__file__ if module.startswith(FILE_MODULE_PREFIX) else module}:{name}"
    _unnamed[f"__main__:{name}"] = target
    return f"__main__:{name}"


def remember(targets: Mapping[str, Any]) -> None:
    """Make references from another process hold in this one."""
    _unnamed.update(targets)


def pickle_files_by_value() -> None:
    """Another process cannot import what was loaded from a file, so cloudpickle must send its code."""
    for loaded in _loaded.values():
        cloudpickle.register_pickle_by_value(loaded.module)


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the rest: `:Name`, or nothing for a whole file."""
    place, colon, name = reference.rpartition(":")
    return (reference, "") if reference.endswith(".py") else (place, colon + name)


def source_file(reference: str) -> Path | None:
    """The file that a `file.py` or `file.py:Name` reference points to."""
    place = split_reference(reference)[0]
    return Path(place) if place.endswith(".py") else None


def load(reference: str, kind: str, built_in: Mapping[str, str] | None = None) -> Any:
    """The object that `reference` names. `kind` is the recipe key, for messages."""
    if reference in _unnamed:
        return _unnamed[reference]
    place, _, name = (built_in or {}).get(reference, reference).rpartition(":")
    if not place:
        hint = suggest(reference, built_in) + " " if built_in and not reference.endswith(".py") else ""
        raise UsageError(f"Unknown {kind} {reference!r}. {hint}Name your own as file.py:Name or module:Name.")
    module = load_module(place, kind)
    if not hasattr(module, name) and place == "__main__":
        raise UsageError(
            f"The {kind} {name} came from a script or notebook. Give it again: {kind}=file.py:{name}."
        )
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{place} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def load_module(place: str, kind: str) -> ModuleType:
    try:
        return _run_file(Path(place)).module if place.endswith(".py") else _import(place)
    except Exception as error:
        raise UsageError(f"Could not load the {kind} from {place}: {describe(error)}") from error


def files_behind(reference: str) -> list[Path]:
    """The user's file that a loaded reference comes from, then the modules imported from its folder.

    Empty for what a package provides.
    """
    place = split_reference(reference)[0]
    file = source_file(reference) or ("." not in place and getattr(sys.modules.get(place), "__file__", None))
    if not file or not Path(file).is_file() or reference in _unnamed:
        return []
    path = Path(file).resolve()
    if path.stem.startswith("__") or "site-packages" in path.parts:
        return []
    return [path, *_neighbours(path)]


def _import(name: str) -> ModuleType:
    # An installed command, unlike `python -m`, does not look in the working folder.
    if name.partition(".")[0] not in sys.modules and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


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
    _loaded[path] = _Loaded(source, module)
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
