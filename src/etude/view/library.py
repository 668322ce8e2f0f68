"""A run's episodes for the page: searched a file at a time, newest first, and read a group at a time."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from etude.core.calls import dump
from etude.core.episode import FAULTS, Episode, Turn
from etude.core.images import in_parts
from etude.core.settings import Settings
from etude.data.episodes.image_store import ImageStore
from etude.data.episodes.rows import episode_in
from etude.store.run_folder import by_step, step_name
from etude.utils.errors import RunError
from etude.utils.sequences import common_prefix
from etude.view.overview import within

PAGE = 50
# A search answers with what it has by then, and says where to go on.
SEARCH_SECONDS = 1.0
Split = Literal["train", "test"]
_FOLDERS = {"train": "episodes", "test": "evaluations"}
_LISTED = ["task_id", "group", "reward", "success", "ending"]


class Query(Settings):
    """The search begins at `row` of the step `before`."""

    split: Split = "train"
    step: int | None = None
    task: str = ""
    outcome: Literal["", "success", "failure", "fault"] = ""
    text: str = ""
    before: int | None = None
    row: int = 0


@dataclass(frozen=True)
class Library:
    root: Path

    def steps(self, split: Split) -> list[int]:
        return list(by_step(within(self.root, _FOLDERS[split])))

    def search(self, query: Query) -> dict[str, Any]:
        found: list[dict[str, Any]] = []
        deadline = time.monotonic() + SEARCH_SECONDS
        for step in reversed(self.steps(query.split)):
            if query.step not in (None, step) or (query.before is not None and step > query.before):
                continue
            if time.monotonic() > deadline:
                return {"episodes": found, "more": {"before": step, "row": 0}}
            for entry in self._matches(step, query):
                if len(found) == PAGE:
                    return {"episodes": found, "more": {"before": step, "row": entry["row"]}}
                found.append(entry)
        return {"episodes": found, "more": None}

    def group(self, split: Split, step: int, row: int) -> list[dict[str, Any]]:
        """The episodes that started as that one did. Held-out ones are grouped by task."""
        table = self._read(split, step)
        if not 0 <= row < len(table):
            raise RunError(f"Step {step} has no episode {row}.")
        key = table["group" if split == "train" else "task_id"]
        return self._shown(table, pc.indices_nonzero(pc.equal(key, key[row])).to_pylist(), split, step)

    def whole_step(self, split: Split, step: int, most: int) -> list[dict[str, object]]:
        """Its first episodes, and the rest of their groups."""
        table = self._read(split, step)
        rows = pc.indices_nonzero(pc.is_in(table["group"], table["group"][:most])).to_pylist()
        return self._shown(table, rows, split, step)

    def _shown(self, table: pa.Table, rows: list[int], split: Split, step: int) -> list[dict[str, Any]]:
        images = ImageStore()
        images.read(pc.list_flatten(table["images"]).to_pylist() if "images" in table.column_names else ())
        episodes = (episode_in(row, images) for row in table.take(pa.array(rows, pa.int64())).to_pylist())
        return [
            {"split": split, "step": step, "row": row, **shown(e)}
            for row, e in zip(rows, episodes, strict=True)
        ]

    def _read(self, split: Split, step: int, columns: list[str] | None = None) -> pa.Table:
        try:
            with pq.ParquetFile(within(self.root, _FOLDERS[split], f"{step_name(step)}.parquet")) as file:
                return file.read(columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise RunError(f"The episodes of step {step} cannot be read: {error}") from None

    def _matches(self, step: int, query: Query) -> Iterator[dict[str, object]]:
        texts = ["turns.list.element.messages", "start.text", "steps.list.element.observation.text", "error"]
        columns = [*_LISTED, "turns.list.element.reply"]
        table = self._read(query.split, step, columns + texts if query.text else columns)
        if not len(table):
            return
        won, fault = table["success"].to_numpy(), np.isin(table["ending"].to_numpy(), list(FAULTS))
        keep = {"": won | ~won, "success": won, "failure": ~won & ~fault, "fault": fault}[query.outcome]
        keep = keep & pc.match_substring(table["task_id"], query.task).to_numpy()
        if query.text:
            wanted = {query.text, dump(query.text)[1:-1]}
            searched = (table[name].combine_chunks() for name in ("turns", "start", "steps", "error"))
            keep &= np.any([_holds(column, wanted) for column in searched], axis=0)
        rows = [row for row in np.flatnonzero(keep).tolist() if step != query.before or row >= query.row]
        for row, entry in zip(rows, table.take(pa.array(rows, pa.int64())).to_pylist(), strict=True):
            listed = {key: entry[key] for key in _LISTED}
            yield {"split": query.split, "step": step, "row": row, **listed, "length": len(entry["turns"])}


def _holds(values: pa.Array, wanted: set[str]) -> np.ndarray:
    """For each entry, whether any text in it, however deep, has one of `wanted`."""
    if pa.types.is_struct(values.type):
        return np.any([_holds(part, wanted) for part in values.flatten()], axis=0)
    if pa.types.is_list(values.type):
        owners = pc.list_parent_indices(values).to_numpy()[_holds(pc.list_flatten(values), wanted)]
        return np.bincount(owners, minlength=len(values)) > 0
    hits = (pc.match_substring(values, text, ignore_case=True).fill_null(False) for text in wanted)
    return np.any([hit.to_numpy(zero_copy_only=False) for hit in hits], axis=0)


def shown(episode: Episode) -> dict[str, Any]:
    return {
        "task_id": episode.task.id,
        **{key: getattr(episode, key) for key in ("group", "reward", "success", "ending", "error")},
        "fault": episode.failed,
        "reward_parts": dict(episode.reward_parts),
        "length": len(episode.turns),
        "turns": [_turn(turn, episode.turns[n - 1] if n else None) for n, turn in enumerate(episode.turns)],
        "last": episode.steps[-1][1].observation.text if episode.steps else "",
    }


def _turn(turn: Turn, before: Turn | None) -> dict[str, Any]:
    """It keeps the first `kept` messages of the turn before it. Its last message is always among its own."""
    kept, tokens = common_prefix(before.messages if before else (), turn.messages[:-1]), turn.reply.tokens
    return {
        "kept": kept,
        "continues": bool(before and kept == len(before.messages)),
        "messages": [in_parts(message) for message in turn.messages[kept:]],
        "speaker": turn.speaker,
        "reply": turn.reply.with_marks + turn.reply.written,
        "stop": turn.reply.stop,
        "reward": turn.reward,
        "origin": turn.origin,
        "logprobs": tokens and list(tokens.logprobs),
        "decisions": tokens and tokens.decisions,
        "notes": turn.notes and asdict(turn.notes),
    }
