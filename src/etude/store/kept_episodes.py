"""Where `etude eval` keeps the episodes that it played."""

import re
from collections.abc import Sequence
from pathlib import Path

from etude.core.episode import Episode
from etude.data.episodes.files import write_episodes
from etude.store.digests import digest
from etude.store.run_folder import RUNS, step_name
from etude.utils import files
from etude.utils.errors import UsageError

KEPT = "eval"


def check_episode_file(file: Path) -> None:
    if file.suffix.lower() not in (".parquet", ".jsonl"):
        raise UsageError(f"out is {file}, but must name a .parquet or .jsonl file.")
    files.check_new_file(file)


def write_episode_file(file: Path, episodes: Sequence[Episode], step: int = 0, new: bool = True) -> None:
    with files.atomically(file, new=new) as unfinished:
        write_episodes(unfinished, episodes, step)


def kept_file(run: Path | None, split: str, step: int | None, settings: str) -> Path:
    """An evaluation with the same `settings` replaces the earlier one, and any other has its own file."""
    words = [re.sub(r"\W+", "_", split)[:40], *([] if step is None else [step_name(step)])]
    return (run or RUNS) / KEPT / f"{'-'.join(words)}-{digest(settings):.8}.parquet"


def kept_files(run: Path) -> list[Path]:
    return sorted((run / KEPT).glob("[!.]*.parquet"))
