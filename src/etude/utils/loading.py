"""Finds the object behind `file.py:Name` or `module:Name`. Built-in parts come in the same way."""

import hashlib
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from etude.utils.errors import UsageError, describe, suggest
from etude.utils.imports import Modules, choose_modules, imported_by, is_users, modules_for

FILE_MODULE_PREFIX = "_etude_file_"


@dataclass(frozen=True)
class _Loaded:
    """`imported` names the user's modules that running it brought in."""

    sources: list[bytes]
    module: ModuleType
    imported: list[str]


_loaded: dict[Path, _Loaded] = {}
_unnamed: dict[str, Any] = {}
_held: list[set[Path]] = []


def reference_to(target: object, taken: dict[str, Any]) -> str:
    """A reference that loads `target`. For what cannot be imported, it holds in this process only.

    `taken` gathers those of one recipe, in which two lambdas or closures may have one name.
    """
    module, name = getattr(target, "__module__", ""), getattr(target, "__name__", type(target).__name__)
    importable = getattr(sys.modules.get(module), name, None) is target
    if importable and module != "__main__":
        return f"{sys.modules[module].__file__ if module.startswith(FILE_MODULE_PREFIX) else module}:{name}"
    references = (f"__main__:{name}_{n}" if n > 1 else f"__main__:{name}" for n in count(1))
    reference = next(each for each in references if taken.setdefault(each, target) is target)
    if importable and reference == f"__main__:{name}":
        _unnamed.pop(reference, None)
    else:
        _unnamed[reference] = target
    return reference


def remember(targets: Mapping[str, object]) -> None:
    """Make references from another process hold in this one."""
    _unnamed.update(targets)


def pickle_files_by_value() -> None:
    """Another process cannot import what was loaded from a file, so cloudpickle must send its code."""
    for loaded in _loaded.values():
        cloudpickle.register_pickle_by_value(loaded.module)


@contextmanager
def holding_code() -> Iterator[None]:
    """Until the block ends, editing a file that has been loaded changes nothing."""
    _held.append(set(_loaded))
    try:
        yield
    finally:
        _held.pop()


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


def files_behind(reference: str) -> Modules:
    """The user's file that a reference points to, and then the user's modules that it imports.

    Empty for what a library provides, and for a text that is no reference.
    """
    place = split_reference(reference)[0]
    if place == "__main__":
        script = Path(getattr(sys.modules[place], "__file__", None) or "__main__")
        place = "" if reference in _unnamed or script.stem == "__main__" else str(script)
    if place.endswith(".py"):
        if not os.path.isfile(place) or not is_users(path := Path(place).resolve()):
            return {}
        return {path.name: path, **imported_by(path, _loaded[path].imported if path in _loaded else ())}
    if not re.fullmatch(r"\w+(\.\w+)*:[\w./-]+", reference):
        return {}
    modules = modules_for([place], _search_folder(place))
    own = (place.replace(".", "/") + ending for ending in ("/__init__.py", ".py"))
    return next(({name: modules[name], **modules} for name in own if name in modules), {})


def _search_folder(module: str) -> Path:
    file = getattr(sys.modules.get(top := module.partition(".")[0]), "__file__", None)
    if not file:
        return Path.cwd()
    return Path(file).parent if Path(file).stem == top else Path(file).parent.parent


def _import(name: str) -> ModuleType:
    # An installed command, unlike `python -m`, does not look in the working folder.
    if name.partition(".")[0] not in sys.modules and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _run_file(path: Path) -> _Loaded:
    """Run a file once for each content, so that a notebook sees edits and two references share a module."""
    if _held and path.resolve() in _held[-1]:
        return _loaded[path.resolve()]
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    path = path.resolve()
    imported = imported_by(path)
    sources = [file.read_bytes() for file in (path, *imported.values())]
    if not choose_modules(imported) and path in _loaded and _loaded[path].sources == sources:
        return _loaded[path]
    name = FILE_MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    before = set(sys.modules)
    exec(compile(sources[0], str(path), "exec", dont_inherit=True), vars(module))
    # It may have added to the search path, and so have shown more of what it imports.
    sources[1:] = [file.read_bytes() for file in imported_by(path).values()]
    _loaded[path] = _Loaded(sources, module, sorted(filter(_is_users_module, sys.modules.keys() - before)))
    return _loaded[path]


def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and is_users(Path(file))
