"""A run's settings as an export records them: without credentials, and with files by their names alone."""

import ntpath
import os
import shlex
from contextlib import suppress
from pathlib import Path

from etude.config import raw
from etude.config.raw import RawSettings
from etude.store.run_folder import RunFolder
from etude.store.snapshot import SOURCES
from etude.utils import files
from etude.utils.credentials import masked_settings

_COMMANDS = ("agent.command", "env.mcp")
_PROSE = ("system", "prompt", "format")


def portable(settings: RawSettings) -> RawSettings:
    def without_folders(key: str, text: str) -> str:
        if key.startswith(_COMMANDS):
            with suppress(ValueError):
                return shlex.join(map(_name_of, shlex.split(text)))
        return text if key.endswith(_PROSE) else _name_of(text)

    return raw.map_texts(masked_settings(settings), without_folders)


def copy_code(folder: RunFolder, destination: Path) -> list[str]:
    """The run's copies of the user's modules and of the files beside them. Tasks stay behind."""
    beside = {Path(file).name for file in raw.get(folder.recipe(), "env", "extra_files") or ()}
    sources = folder.path / SOURCES
    copied = [file for file in sorted(sources.rglob("*")) if file.suffix == ".py" or file.name in beside]
    for file in copied:
        files.copy(file, destination / SOURCES / file.relative_to(sources))
    return [file.relative_to(sources).as_posix() for file in copied]


def _name_of(text: str) -> str:
    return ntpath.basename(text.rstrip("/\\")) if os.path.isabs(text) else text
