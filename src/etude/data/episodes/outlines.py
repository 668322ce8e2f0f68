"""Episodes without their prompts, tokens and images, which are read many times as fast."""

import json
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from etude.core.calls import ToolCall
from etude.core.env import Observation, Step
from etude.core.episode import Episode, Turn
from etude.core.policy import Reply
from etude.core.task import Task
from etude.data.episodes.schema import PLAIN_COLUMNS
from etude.utils.errors import RunError

# A Parquet file, on the disk or in memory.
Parquet: TypeAlias = Path | pa.Buffer
_OUTCOME = ["task_id", "task_seed", "task_data", "split", "reward_parts", *PLAIN_COLUMNS]
_COURSE = [
    "restarts",
    *(f"turns.list.element.{name}" for name in ("reply", "tool_calls", "stop")),
    *(f"steps.list.element.{name}" for name in ("action", "observation.text", "success", "stats")),
]


def read_columns(source: Parquet, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(source) as file:
            return file.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise RunError(f"{source} is missing or damaged: {error}") from None


def read_outcomes(source: Parquet) -> list[Episode]:
    """Each has its task, rewards and ending, and no turns or steps."""
    return _episodes(source, _OUTCOME)


def read_outlines(source: Parquet) -> list[Episode]:
    """Each also has its replies, and the actions, texts and stats of its steps."""
    return _episodes(source, _OUTCOME + _COURSE)


def _episodes(source: Parquet, columns: list[str]) -> list[Episode]:
    try:
        return [_episode(row) for row in read_columns(source, columns).to_pylist()]
    except (LookupError, TypeError, ValueError) as error:
        raise RunError(f"{source} does not hold Etude's episodes: {error!r:.200}") from None


def _episode(row: dict[str, Any]) -> Episode:
    return Episode(
        task=Task(row["task_id"], row["task_seed"], dict(json.loads(row["task_data"])), row["split"]),
        **{name: row[name] for name in PLAIN_COLUMNS},
        reward_parts=dict(row["reward_parts"]),
        restarts=tuple(row.get("restarts", ())),
        turns=tuple(Turn(messages=(), reply=_reply(turn)) for turn in row.get("turns", ())),
        steps=tuple((step["action"], _step(step)) for step in row.get("steps", ())),
    )


def _reply(turn: dict[str, Any]) -> Reply:
    calls = tuple(filter(None, map(ToolCall.parse, turn["tool_calls"])))
    return Reply(turn["reply"], turn["stop"], tool_calls=calls)


def _step(step: dict[str, Any]) -> Step:
    return Step(Observation(step["observation"]["text"]), success=step["success"], stats=dict(step["stats"]))
