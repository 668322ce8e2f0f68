"""What the viewer shows: runs, and files of episodes or chats. Folders are looked at afresh each time."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from etude.core.task import Split
from etude.data.chats.as_episodes import episodes_in
from etude.data.episodes.files import holds_episodes, in_memory
from etude.data.episodes.outlines import Parquet, read_outcomes
from etude.report.metrics import outcomes
from etude.store.digests import digest
from etude.store.kept_episodes import KEPT, kept_files
from etude.store.run_folder import by_step, runs_in
from etude.utils.errors import EtudeError, describe
from etude.utils.files import distinct_names
from etude.view.overview import file_stamp, overview, stamp, within

_FOLDERS = {"train": "episodes", "test": "evaluations"}
_MOST_SKIPS_SHOWN = 3


class Source(ABC):
    kind: str

    def __init__(self, path: Path, number: int) -> None:
        """`number` picks its colour."""
        self.path, self.number = path, number
        self._overview: dict[str, Any] = {}
        self._lock = threading.RLock()

    @abstractmethod
    def stamp(self) -> str:
        """Changes when its overview does."""

    @abstractmethod
    def tables(self, split: Split) -> dict[int, Parquet]:
        """Its episodes by step, oldest first."""

    @abstractmethod
    def _read_overview(self) -> dict[str, Any]: ...

    def overview(self) -> dict[str, Any]:
        with self._lock:
            if self._overview.get("stamp") != (now := self.stamp()):
                self._overview = {**self._read_overview(), "stamp": now}
            return self._overview


class RunSource(Source):
    kind = "run"

    def stamp(self) -> str:
        return stamp(self.path)

    def tables(self, split: Split) -> dict[int, Parquet]:
        tables = by_step(within(self.path, _FOLDERS[split]))
        return {step: file for step, file in tables.items() if not file.is_symlink() or self._holds(file)}

    def _holds(self, link: Path) -> bool:
        return link.resolve().is_relative_to(self.path.resolve())

    def _read_overview(self) -> dict[str, Any]:
        return overview(self.path)


class FileSource(Source):
    """Its episodes are one held-out table, of step 0."""

    kind = "file"
    _table: Parquet = pa.py_buffer(b"")

    def stamp(self) -> str:
        return file_stamp(self.path)

    def tables(self, split: Split) -> dict[int, Parquet]:
        self.overview()
        return {0: self._table} if split == "test" else {}

    def _read_overview(self) -> dict[str, Any]:
        skipped: list[str] = []
        if holds_episodes(self.path):
            self._table, episodes, is_scored = self.path, read_outcomes(self.path), True
        else:
            episodes, is_scored = episodes_in(self.path, skipped.append)
            self._table = in_memory(episodes)
        message = f"{len(skipped):,} records were left out. {' '.join(skipped[:_MOST_SKIPS_SHOWN])}"
        return {
            "episodes": len(episodes),
            "is_scored": is_scored,
            "success": outcomes(episodes)["success"] if is_scored else None,
            "findings": [{"kind": "skipped", "count": 0, "message": message}] if skipped else [],
        }


class Sources:
    """Each has an id that is the same whenever it is viewed, so that an address keeps its meaning."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._known: dict[Path, Source] = {}
        self._lock = threading.Lock()

    def present(self) -> dict[str, Source]:
        named = [found for path in self._paths for found in runs_in(path) or [path]]
        kept = [file for run in named for file in _kept_in(run)]
        with self._lock:
            return {digest(str(path.resolve())): self._source(path) for path in (*named, *kept)}

    def stamps(self) -> list[str]:
        return [f"{key} {_stamp_or_error(source)}" for key, source in self.present().items()]

    def overviews(self) -> list[dict[str, Any]]:
        """One that cannot be read has only its name and the error."""
        sources, found = self.present(), []
        names = distinct_names([source.path for source in sources.values()])
        for key, source in sources.items():
            path, name = source.path, names[source.path]
            if path.parent.name == KEPT and path.parent.parent in names:
                name = f"{names[path.parent.parent]}/{KEPT}/{path.stem}"
            try:
                own = source.overview()
            except Exception as error:  # A damaged record may lack anything.
                own = {"state": "unreadable", "error": describe(error), "findings": []}
            found.append({**own, "id": key, "name": name, "kind": source.kind, "number": source.number})
        return found

    def _source(self, path: Path) -> Source:
        kind = FileSource if path.is_file() else RunSource
        if type(self._known.get(place := path.resolve())) is not kind:
            self._known[place] = kind(path, sum(type(known) is kind for known in self._known.values()))
        return self._known[place]


def _kept_in(run: Path) -> list[Path]:
    found = []
    for file in kept_files(run):
        with suppress(EtudeError):
            found.append(within(run, KEPT, file.name))
    return found


def _stamp_or_error(source: Source) -> str:
    try:
        return source.stamp()
    except (EtudeError, OSError) as error:
        return describe(error)
