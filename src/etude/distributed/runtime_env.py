"""The model, environment and agent of a recipe, with the user's files that they need, for another machine.

Files keep their places relative to each other and to the working folder, below a temporary one.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, chdir
from itertools import islice
from pathlib import Path
from typing import Any

import cloudpickle

from etude.agents.settings import AgentSettings
from etude.config.recipe import Recipe
from etude.config.references import texts_holding
from etude.config.sections import parse_agent, parse_env
from etude.core.fields import Holds
from etude.engine.model.hub import current_snapshot
from etude.engine.settings import ModelSettings
from etude.envs.settings import EnvSettings
from etude.store.digests import files_in, run_named_code, texts_in
from etude.utils.errors import UsageError, describe
from etude.utils.loading import files_behind, load, remember, source_file, split_reference

MAX_BYTES = 256 * 2**20
MAX_FILES = 10_000


class RuntimeEnv:
    """It holds the files that settings name, and the modules that shipped code imports, and nothing else."""

    def __init__(self, recipe: Recipe, warn: Callable[[str], None]) -> None:
        settings = recipe.to_raw()
        self._sections = {section: settings[section] for section in ("model", "env", "agent")}
        if "tasks" not in recipe.env.arguments():  # A request brings its task.
            settings["env"].pop("tasks", None)
        if snapshot := current_snapshot(recipe.model.name, recipe.model.revision):
            settings["model"]["revision"] = snapshot.name  # Another node's cache may hold another commit.
        self._cwd = Path.cwd()
        self._search_path = [os.path.abspath(entry) for entry in sys.path]
        self._files: dict[Path, bytes] = {}
        self._named: set[str] = set()
        self._modes: dict[Path, int] = {}
        self._homes: set[str] = set()
        run_named_code(settings)
        # The method runs only in the first learner. The others need its code, for its losses.
        texts = texts_in({"env": settings["env"], "agent": settings["agent"]}) | texts_holding(
            settings, Holds.CODE
        )
        paths = {"adapter": recipe.model.adapter, "tasks": settings["env"].get("tasks")}
        texts |= {key: path for key, path in paths.items() if isinstance(path, str)}
        for key, text in texts.items():
            modules = files_behind(text)
            self._homes |= {str(file.parents[name.count("/")]) for name, file in modules.items()}
            name = split_reference(text)[0] if modules else text
            if modules and (file := source_file(text)):  # As it is named, which may be through a link.
                modules[""] = Path(os.path.abspath(file))
            # A folder may happen to be called as a built-in part is.
            files = list(modules.values()) or ([] if key.endswith(".name") else self._files_at(text))
            if files and self._add(name, files, warn) and os.path.isabs(name):
                self._named.add(name)
        try:
            self._unnamed = cloudpickle.dumps(
                {t: load(t, "env") for t in texts.values() if t.startswith("__main__:")}
            )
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
                _below(root, file).chmod(self._modes[file])
            sections = _moved(sections, self._named, root)
        _below(root, self._cwd).mkdir(parents=True, exist_ok=True)
        stack.enter_context(chdir(_below(root, self._cwd)))
        sys.path += [str(_below(root, Path(entry))) for entry in self._search_path if entry in self._homes]
        remember(cloudpickle.loads(self._unnamed))
        model = ModelSettings.parse(sections["model"], "model")
        return model, parse_env(sections["env"]), parse_agent(sections["agent"])

    def _files_at(self, name: str) -> list[Path]:
        path = Path(os.path.abspath(name)) if "\0" not in name else self._cwd
        if self._cwd.is_relative_to(path) or path.name.startswith(".") or not os.path.exists(path):
            return []
        return list(islice(files_in(path), MAX_FILES + 1))

    def _add(self, name: str, files: Sequence[Path], warn: Callable[[str], None]) -> bool:
        """Whether there was room for them."""
        new = {file: file.stat() for file in files if file not in self._files}
        room = MAX_BYTES - sum(map(len, self._files.values()))
        if len(files) > MAX_FILES or sum(status.st_size for status in new.values()) > room:
            warn(f"{name} is too large to ship. Other machines must find it at that path.")
            return False
        self._files |= {file: file.read_bytes() for file in new}
        self._modes |= {file: status.st_mode for file, status in new.items()}
        return True


def _holds(file: Path, content: bytes) -> bool:
    return os.path.isfile(file) and file.read_bytes() == content


def _below(root: Path, path: Path) -> Path:
    return root.joinpath(*path.parts[1:])


def _moved(sections: dict[str, Any], named: set[str], root: Path) -> dict[str, object]:
    def quoted(path: object) -> str:
        return json.dumps(str(path))[1:-1]

    places = {quoted(name): quoted(_below(root, Path(name))) for name in named}
    pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True))) or "(?!)"
    return json.loads(re.sub(pattern, lambda match: places[match[0]], json.dumps(sections, default=str)))
