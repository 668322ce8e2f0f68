"""The records of a user's file or list, as tasks."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.core.task import Fields, Task
from etude.data.files.cells import is_given
from etude.data.files.records import Row
from etude.data.tasks.questions import content_of
from etude.data.tasks.split_names import TEST, is_held_out, split_in
from etude.data.tasks.task_files import read_task_file
from etude.utils.errors import UsageError
from etude.utils.seeds import derive
from etude.utils.text import clean_text

MAX_TASKS = 2_000_000

# A task, and the split that its record named.
Marked = tuple[Task, str | None]


def read_tasks(source: str | Sequence[Any], key: str, distinct_ids: bool = False) -> list[Marked]:
    records: list[Row]
    if isinstance(source, str):
        records = read_task_file(Path(source), MAX_TASKS)
    else:
        records = [(f"{key}, item {n}", record) for n, record in enumerate(source, 1)]
    if not records:
        raise UsageError(f"{key} holds no tasks.")
    marked = [_task(place, record) for place, record in records]
    if distinct_ids:
        _require_distinct_ids(records, marked)
    return marked


def _require_distinct_ids(records: Sequence[Row], marked: Sequence[Marked]) -> None:
    """Methods keep what they know of a training task under its id."""
    first: dict[str, Task] = {}
    for (place, record), (task, split) in zip(records, marked, strict=True):
        if is_held_out(split) or (other := first.setdefault(task.id, task)) is task:
            continue
        # Among a million ids that were made from contents, two may be equal by chance.
        named = isinstance(record, Mapping) and any(str(key).lower() in ("id", "_id") for key in record)
        if named and content_of(other) != content_of(task):
            raise UsageError(
                f"{place}: an earlier, different task also has the id {task.id!r:.40}. Give each its own, or "
                "rename that field, and ids are made from the tasks' contents."
            )


def _task(place: str, record: object) -> Marked:
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, Mapping):
        raise UsageError(f"{place}: a task must be an object or a string, not {type(record).__name__}.")
    if "_id" in record and "id" not in record:
        record = {"id" if key == "_id" else key: value for key, value in record.items()}
    own = {str(key).lower(): value for key, value in record.items() if is_given(value)}
    data = {key: value for key, value in record.items() if str(key).lower() not in ("id", "seed", "split")}
    if list(data) == ["data"] and isinstance(data["data"], Mapping):
        data = dict(data["data"])
    split = _split(place, own["split"]) if "split" in own else None
    identity = str(own["id"]).strip() if "id" in own else json.dumps(data, sort_keys=True, default=str)
    seed = str(own.get("seed", derive(identity) % 2**31)).strip().removesuffix(".0")
    if not (seed.isdecimal() and len(seed) < 20 and int(seed) < 2**63):
        raise UsageError(
            f"{place}: the seed is {own['seed']!r}, but must be a whole number from 0 to 2^63 - 1."
        )
    name = clean_text(identity, "an id") if "id" in own else f"{derive(identity, seed) % 16**10:010x}"
    return Task(name, int(seed), Fields(data), "test" if is_held_out(split) else "train"), split


def _split(place: str, given: object) -> str:
    """Test sets keep their own names, such as `test_hard`, so that they stay apart."""
    name = str(given).strip().lower()
    if (split := split_in(name)) is None:
        raise UsageError(f"{place}: the split is {given!r:.40}, but must be 'train', 'validation' or 'test'.")
    return name if split == TEST and not name.isalpha() else split
