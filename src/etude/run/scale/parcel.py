"""The model, environment and agent of a recipe, with the user's files that they need, for another machine.

Files keep their places relative to each other and to the working folder, below a temporary one.
"""

import ast
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from typing import Any

import cloudpickle

from etude.agents.settings import AgentSettings
from etude.core.errors import UsageError, describe
from etude.core.loading import load, remember, split_reference
from etude.engine.settings import ModelSettings
from etude.envs.settings import EnvSettings
from etude.run.capturing import words_of
from etude.run.recipe import Recipe
from etude.run.sections import parse_agent, parse_env

MAX_BYTES = 256 * 2**20
MAX_FILES = 10_000
_REFERENCE = re.compile(r"(\w+)[\w.]*:\w+")


class Parcel:
    """It holds the files that settings name, and those that shipped code imports or names in a string."""

    def __init__(self, recipe: Recipe, warn: Callable[[str], None]) -> None:
        layer = recipe.to_layer()
        self._sections = {section: layer[section] for section in ("model", "env", "agent")}
        if "tasks" not in recipe.env.arguments():  # A play brings its task.
            layer["env"].pop("tasks", None)
        self._cwd = Path.cwd()
        self._search_path = [os.path.abspath(entry) for entry in sys.path]
        self._files: dict[Path, bytes] = {}
        self._named: set[str] = set()
        self._seen: set[Path] = set()
        env = {key: value for key, value in layer["env"].items() if key != "tasks" or isinstance(value, str)}
        losses = [getattr(stage.method, "loss", None) for stage in recipe.all_stages]
        texts = list(_texts([env, layer["agent"], recipe.model.adapter, losses]))
        for text in _texts([layer["agent"].get("command"), env.get("mcp")]):
            texts += words_of(text)
        for text in texts:
            module = _REFERENCE.fullmatch(text)
            for name in {text, split_reference(text)[0], *([module[1], f"{module[1]}.py"] if module else ())}:
                if self._add(name, self._cwd, warn) and os.path.isabs(name):
                    self._named.add(name)
        try:
            self._unnamed = cloudpickle.dumps({t: load(t, "env") for t in texts if t.startswith("__main__:")})
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"Code from a script cannot be sent to a worker: {describe(error)}") from error

    def open(self, stack: ExitStack) -> tuple[ModelSettings, EnvSettings, AgentSettings]:
        """The working folder changes until `stack` closes. Originals are used where they can be seen."""
        sections, root = self._sections, Path(self._cwd.anchor)
        if not self._cwd.is_dir() or not all(_holds(file, content) for file, content in self._files.items()):
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etude-shipped-")))
            for file, content in self._files.items():
                _below(root, file).parent.mkdir(parents=True, exist_ok=True)
                _below(root, file).write_bytes(content)
            sections = _moved(sections, self._named, root)
        _below(root, self._cwd).mkdir(parents=True, exist_ok=True)
        stack.enter_context(chdir(_below(root, self._cwd)))
        homes = {str(file.parent) for file in self._files}
        sys.path += [str(_below(root, Path(entry))) for entry in self._search_path if entry in homes]
        remember(cloudpickle.loads(self._unnamed))
        model = ModelSettings.parse(sections["model"], "model")
        return model, parse_env(sections["env"]), parse_agent(sections["agent"])

    def _add(self, name: str, folder: Path, warn: Callable[[str], None]) -> bool:
        """Whether `name` is a file or a folder that is now in the parcel."""
        path = Path(os.path.abspath(folder / name)) if "\0" not in name else folder
        if folder.is_relative_to(path) or path.name.startswith(".") or not os.path.exists(path):
            return False
        if path not in self._seen:
            self._seen.add(path)
            files, room = [], MAX_BYTES - sum(map(len, self._files.values()))
            for file in _files_in(path):
                files.append(file)
                if (room := room - file.stat().st_size) < 0 or len(files) > MAX_FILES:
                    warn(f"{path} is too large to ship. Other machines must find it at that path.")
                    return False
            self._files |= {file: file.read_bytes() for file in files}
            for file in (file for file in files if file.suffix == ".py"):
                for mention in _mentions(self._files[file]):
                    self._add(mention, file.parent, warn)
                    self._add(mention, self._cwd, warn)
        return any(file.is_relative_to(path) for file in self._files)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _mentions(source: bytes) -> Iterator[str]:
    """Relative paths that the code may mean."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [getattr(node, "module", None)] if isinstance(node, ast.ImportFrom) else []
                for module in filter(None, modules or [alias.name for alias in node.names]):
                    yield from (module.partition(".")[0] + ending for ending in ("", ".py"))
            elif (
                isinstance(node, ast.Constant)
                and isinstance(node.value, str)
                and not os.path.isabs(node.value)
            ):
                yield node.value


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        yield from (
            file for name in names if not name.startswith(".") and (file := Path(folder, name)).is_file()
        )


def _holds(file: Path, content: bytes) -> bool:
    return os.path.isfile(file) and file.read_bytes() == content


def _below(root: Path, path: Path) -> Path:
    return root.joinpath(*path.parts[1:])


def _moved(sections: dict[str, Any], named: set[str], root: Path) -> dict[str, Any]:
    def quoted(path: object) -> str:
        return json.dumps(str(path))[1:-1]

    places = {quoted(name): quoted(_below(root, Path(name))) for name in named}
    pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True))) or "(?!)"
    return json.loads(re.sub(pattern, lambda match: places[match[0]], json.dumps(sections, default=str)))
