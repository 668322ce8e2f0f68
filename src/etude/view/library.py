"""A source's episodes for the page: searched a table at a time, newest first, and read a group at a time."""

import time
from collections.abc import Iterator
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from etude.core.episode import FAULTS, Episode
from etude.core.settings import Settings
from etude.core.task import Split
from etude.data.episodes.image_store import ImageStore
from etude.data.episodes.outlines import Parquet, read_columns, read_outlines
from etude.data.episodes.rows import episode_in
from etude.report.diagnosis.summary import Diagnosis, diagnose
from etude.utils.errors import RunError
from etude.view.shown import shown
from etude.view.sources import Source
from etude.view.text_search import TextIndex, rows_with

PAGE = 50
# A search answers with what it has by then, and says where to go on.
SEARCH_SECONDS = 1.0
MAP_EVALUATIONS = 24
_LISTED = ["task_id", "group", "sample", "reward", "success", "ending"]


class Query(Settings):
    """The search begins at `row` of the step `before`."""

    split: Split = "train"
    step: int | None = None
    task: str = ""
    outcome: Literal["", "success", "failure", "fault"] = ""
    text: str = ""
    before: int | None = None
    row: int = 0


def spread(steps: list[int], count: int) -> list[int]:
    """At most `count` of them, evenly spaced, with the first and the last."""
    return sorted({steps[n * (len(steps) - 1) // (count - 1)] for n in range(count)}) if steps else []


class Library:
    def __init__(self, source: Source, index: TextIndex | None = None) -> None:
        self._source, self._index = source, index or TextIndex()

    def steps(self, split: Split) -> list[int]:
        return list(self._source.tables(split))

    def search(self, query: Query) -> dict[str, Any]:
        """A table that cannot be read is passed over, and named among the `problems`."""
        answer: dict[str, Any] = {"episodes": [], "problems": [], "more": None}
        deadline = time.monotonic() + SEARCH_SECONDS
        for step, table in reversed(self._source.tables(query.split).items()):
            if query.step not in (None, step) or (query.before is not None and step > query.before):
                continue
            if time.monotonic() > deadline:
                return answer | {"more": {"before": step, "row": 0}}
            try:
                for entry in self._matches(table, step, query):
                    if len(answer["episodes"]) == PAGE:
                        return answer | {"more": {"before": step, "row": entry["row"]}}
                    answer["episodes"].append(entry)
            except (RunError, OSError, ValueError) as error:
                answer["problems"].append(f"The episodes of step {step} cannot be read. {error}")
        return answer

    def groups(self, split: Split, step: int, rows: list[int]) -> list[dict[str, Any]]:
        """The episodes that started as those of `rows` did. Held-out ones are grouped by task."""
        table = read_columns(self._table(split, step))
        if strays := [row for row in rows if not 0 <= row < len(table)]:
            raise RunError(f"Step {step} has no episode {strays[0]}.")
        key = table["group" if split == "train" else "task_id"]
        rows = pc.indices_nonzero(pc.is_in(key, key.take(pa.array(rows, pa.int64())))).to_pylist()
        images = ImageStore()
        images.read(pc.list_flatten(table["images"]).to_pylist() if "images" in table.column_names else ())
        episodes = (episode_in(row, images) for row in table.take(pa.array(rows, pa.int64())).to_pylist())
        return [
            {"split": split, "step": step, "row": row, **shown(e)}
            for row, e in zip(rows, episodes, strict=True)
        ]

    def count(self, split: Split, step: int) -> int:
        return len(read_columns(self._table(split, step), ["group"]))

    def held_out(self, step: int) -> list[Episode]:
        return read_outlines(self._table("test", step))

    def diagnosis(self, step: int, against: list[Episode] | None) -> Diagnosis:
        tables = self._source.tables("test")
        mapped = spread([each for each in tables if each <= step], MAP_EVALUATIONS)
        return diagnose(self.held_out(step), None, {each: tables[each] for each in mapped}, against)

    def _table(self, split: Split, step: int) -> Parquet:
        if step not in (tables := self._source.tables(split)):
            raise RunError(f"There are no such episodes of step {step}.")
        return tables[step]

    def _matches(self, table: Parquet, step: int, query: Query) -> Iterator[dict[str, object]]:
        if query.text and not self._index.may_hold(query.text, table):
            return
        if query.task and query.task not in read_columns(table, ["task_id"])["task_id"].to_pylist():
            return
        entries = read_columns(table, [*_LISTED, "turns.list.element.stop"]).to_pylist()
        for row in rows_with(query.text, table) if query.text else range(len(entries)):
            entry = entries[row]
            outcome = "fault" if entry["ending"] in FAULTS else "success" if entry["success"] else "failure"
            if query.outcome not in ("", outcome) or query.task not in ("", entry["task_id"]):
                continue
            if step != query.before or row >= query.row:
                listed = {key: entry[key] for key in _LISTED}
                yield {
                    "split": query.split,
                    "step": step,
                    "row": row,
                    **listed,
                    "length": len(entry["turns"]),
                }
