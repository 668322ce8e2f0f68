"""Files of episodes, in Parquet or JSONL, with one row each."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from etude.core.episode import Episode
from etude.data.episodes.image_store import ImageStore
from etude.data.episodes.rows import episode_in, row_of
from etude.data.episodes.schema import SCHEMA
from etude.data.files.records import each_record
from etude.utils.errors import UsageError

# A row spells out its tokens as Python numbers, so only a few are held at once.
_BATCH_ROWS = 64


def write_episodes(path: Path, episodes: Iterable[Episode], step: int) -> None:
    table = _table(episodes, step)
    if path.suffix.lower() == ".parquet":
        pq.write_table(table, path, compression="zstd")
    else:
        path.write_text(_lines(table), encoding="utf-8")


def in_memory(episodes: Iterable[Episode]) -> pa.Buffer:
    """What a Parquet file of them would hold."""
    sink = pa.BufferOutputStream()
    pq.write_table(_table(episodes, 0), sink)
    return sink.getvalue()


def holds_episodes(path: Path) -> bool:
    """Whether it is a Parquet file with the columns of Etude's episodes."""
    try:
        return {"task_id", "turns", "ending"} <= set(pq.read_schema(path).names)
    except pa.ArrowException:
        return False


def append_episode(path: Path, episode: Episode) -> None:
    """To a JSONL file, on a line of its own even if the last one was cut short."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        start = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(start + _lines(_table([episode], 0)).encode())


def _table(episodes: Iterable[Episode], step: int) -> pa.Table:
    images, tables = ImageStore(), [SCHEMA.empty_table()]
    rows = (row_of(episode, step, images) for episode in episodes)
    while batch := list(islice(rows, _BATCH_ROWS)):
        tables.append(pa.Table.from_pylist(batch, SCHEMA))
    return pa.concat_tables(tables)


def _lines(table: pa.Table) -> str:
    rows = (row for batch in table.to_batches() for row in batch.to_pylist(maps_as_pydicts="strict"))
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_episode_file(path: Path) -> list[Episode]:
    episodes, images = [], ImageStore()
    for place, row in each_record(path):
        try:
            episodes.append(episode_in(row, images))
        except ValueError as error:
            raise UsageError(f"{place}: {error}.") from None
    return episodes
