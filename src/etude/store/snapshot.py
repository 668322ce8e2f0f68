"""Copies of the user's files in the run folder, which make the folder enough to repeat the run."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from etude.config import raw
from etude.config.raw import RawSettings
from etude.config.references import references_in
from etude.core.fields import Holds
from etude.utils import files
from etude.utils.loading import files_behind, split_reference

SOURCES = "sources"
MAX_EXTRA_BYTES = 2**26


def copy_sources(settings: RawSettings, folder: Path) -> dict[str, str]:
    """Copy what `settings` refer to and point them at the copies. Returns the originals, by dotted key."""
    originals = {}
    homes: dict[Path, Path] = {}

    def keep(named: dict[str, Path]) -> str:
        """Files from one folder stay together, and modules go with the first file, which imports them."""
        name, first = next(iter(named.items()))
        home = first.parents[name.count("/")]
        place = homes.setdefault(home, Path(SOURCES, str(len(homes) + 1) if homes else ""))
        for relative, file in named.items():
            files.copy(file, folder / place / relative)
        return (place / name).as_posix()

    for reference in sorted(references_in(settings), key=lambda each: Holds.CODE not in each.kinds):
        key, kinds, value = reference.key, reference.kinds, reference.value
        is_copied = Holds.TASKS in kinds or (Holds.FILE in kinds and Holds.IN_PLACE not in kinds)
        if Holds.TASKS in kinds and not isinstance(value, str):
            reference.replace(f"{SOURCES}/{key.removesuffix('.tasks')}-task-list.json")
            (folder / SOURCES).mkdir(exist_ok=True)
            (folder / reference.value).write_text(json.dumps(value), encoding="utf-8")
        elif Holds.CODE in kinds and (modules := files_behind(value)):
            copy, (relative, original) = keep(modules), next(iter(modules.items()))
            # For the record only: loading a script would run it, and a package's module needs its package.
            if not value.startswith("__main__:") and "/" not in relative:
                originals[key] = f"{original}{split_reference(value)[1]}"
                reference.replace(copy + split_reference(value)[1])
        elif is_copied and os.path.isfile(value):
            originals[key] = os.path.abspath(value)
            reference.replace(keep({Path(value).name: Path(originals[key])}))
    # Code that is run from its copy looks there for the files that lay beside it.
    for file in map(Path, raw.get(settings, "env", "extra_files") or ()):
        if file.is_file() and file.parent in homes and file.stat().st_size <= MAX_EXTRA_BYTES:
            keep({file.name: file})
    adapter = raw.get(settings, "model", "adapter")
    if adapter and Path(adapter).is_dir():
        settings["model"]["adapter"] = f"{SOURCES}/starting-adapter"
        for file in (*Path(adapter).glob("adapter_*.*"), *Path(adapter).glob("*/adapter_*.*")):
            files.copy(file, folder / settings["model"]["adapter"] / file.relative_to(adapter))
    return originals


def with_copies(stored: RawSettings, originals: Mapping[str, str], folder: Path) -> RawSettings:
    """A run's recipe with absolute paths. It needs no types, so none of the run's code is loaded."""

    def absolute(key: str, text: str) -> str:
        is_copy = (key in originals or raw.holds_tasks(key)) and text.startswith(f"{SOURCES}/")
        return os.path.abspath(folder / text) if is_copy else text

    return raw.map_texts(stored, absolute) | raw.anchored({"model": stored["model"]}, folder)


def with_originals(
    settings: RawSettings,
    originals: Mapping[str, str],
    usable: Callable[[str, str], bool] = lambda key, original: True,
) -> RawSettings:
    """A file is used in its own place while it is there.

    Code may read files beside it, and a resume must notice an edit instead of passing over it.
    """

    def prefer(key: str, copy: str) -> str:
        original = originals.get(key, "")
        is_there = os.path.isfile(original) or os.path.isfile(split_reference(original)[0])
        return original if is_there and usable(key, original) else copy

    return raw.map_texts(settings, prefer)
