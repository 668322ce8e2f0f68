"""Streams the records of a file, a folder, a glob or a data set on the Hugging Face Hub."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from etude.core.episode import Episode
from etude.core.errors import RunError, UsageError, describe
from etude.data.album import Album
from etude.data.formats.reading import read_record
from etude.data.json_stream import BadRecord
from etude.data.records import stream_records
from etude.data.transcript import Transcript, Unreadable

MAX_NAMED_SKIPS = 20
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz", ".parquet")
_HUB = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:/(.+))?")


@dataclass(frozen=True)
class Entry:
    """A record. If it is one of our own, `episode` also has what no transcript holds."""

    place: str
    format: str
    transcripts: list[Transcript]
    episode: Episode | None


class Skips:
    """Names the first records that are left out, and counts them all."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.count, self._warn = 0, warn

    def __call__(self, problem: str) -> None:
        self.count += 1
        if self.count <= MAX_NAMED_SKIPS:
            self._warn(f"Skipped {problem}")

    def close(self) -> None:
        if self.count > MAX_NAMED_SKIPS:
            self._warn(f"Skipped {self.count:,} records in all.")


def read_trajectories(
    source: str, on_bad: Callable[[str], None] | None = None, how: str = "give --skip-bad"
) -> Iterator[Entry]:
    """A bad record is an error, unless there is `on_bad` to be told of it. `how` says how to ask for that."""
    for file in files_in(source):
        album = Album()
        for place, record in stream_records(file):
            try:
                if isinstance(record, BadRecord):
                    raise record
                entry = Entry(place, *read_record(record, album))
            except (BadRecord, Unreadable) as error:
                problem = str(error) if isinstance(error, BadRecord) else f"{place}: {error}."
                if on_bad is None:
                    raise UsageError(f"{problem} To leave such records out, {how}.") from None
                on_bad(problem)
                continue
            yield entry


def files_in(source: str) -> list[Path]:
    if hub := _HUB.fullmatch(source):
        return _download(hub[1], hub[2])
    path = Path(source).expanduser()
    if (path / "run.json").is_file():
        path /= "episodes"
    if path.is_file():
        return [path]
    found = _data_files(path) if path.is_dir() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    if not (files := [file for file in found if file.is_file()]):
        raise UsageError(f"There is no file of trajectories at {source}. For the Hub, write hf://OWNER/NAME.")
    return files


def _data_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.rglob("*")) if file.name.lower().endswith(_SUFFIXES))
    return [
        file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def _download(repository: str, pattern: str | None) -> list[Path]:
    """Without a pattern, the training split if there is one, so that test data is not taken by accident."""
    import huggingface_hub

    try:
        names = huggingface_hub.list_repo_files(repository, repo_type="dataset")
        names = sorted(name for name in names if name.endswith(_SUFFIXES) and "dataset_info" not in name)
        chosen = [n for n in names if (fnmatch(n, pattern) if pattern else "train" in n)] or (
            [] if pattern else names
        )
        files = [
            Path(huggingface_hub.hf_hub_download(repository, name, repo_type="dataset")) for name in chosen
        ]
    except Exception as error:
        raise RunError(f"Could not fetch the data set {repository}: {describe(error)}") from error
    if not files:
        raise UsageError(f"The data set {repository} has no such JSON or Parquet file.")
    return files
