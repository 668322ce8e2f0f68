"""Episodes as Parquet, one row each.

A turn stores only what it adds to its parent, so size is linear in turns: its messages are the parent's
first `kept_messages` and then `messages`, and its prompt is the first `kept_ids` of the parent's prompt
and reply, and then `prompt_ids`.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etude.core.env import Observation, Step
from etude.core.episode import Episode, Turn
from etude.core.policy import Reply, Tokens
from etude.core.sequences import common_prefix
from etude.core.task import Task

_IDS, _TEXTS, _PARTS = pa.list_(pa.int32()), pa.list_(pa.string()), pa.map_(pa.string(), pa.float64())
_OBSERVATION = pa.struct({"text": pa.string(), "choices": _TEXTS, "state": pa.string()})
_TURN = pa.struct(
    {
        "role": pa.string(),
        "origin": pa.string(),
        "parent": pa.int32(),
        "kept_messages": pa.int32(),
        "messages": _TEXTS,
        "reply": pa.string(),
        "stop": pa.string(),
        "reward": pa.float64(),
        "state": pa.string(),
        "choices": _TEXTS,
        "kept_ids": pa.int32(),
        "prompt_ids": _IDS,
        "reply_ids": _IDS,
        "logprobs": pa.list_(pa.float64()),
        "allowed": pa.list_(_IDS),
        "temperature": pa.float64(),
        "version": pa.int64(),
    }
)
_STEP = pa.struct(
    {
        "action": pa.string(),
        "observation": _OBSERVATION,
        "reward": pa.float64(),
        "reward_parts": _PARTS,
        "done": pa.bool_(),
        "success": pa.bool_(),
        "truncated": pa.bool_(),
    }
)
_PLAIN = {
    "group": pa.int64(),
    "sample": pa.int64(),
    "seed": pa.int64(),
    "shared_turns": pa.int32(),
    "reward": pa.float64(),
    "success": pa.bool_(),
    "ending": pa.string(),
    "error": pa.string(),
}
SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "task_id": pa.string(),
        "task_seed": pa.int64(),
        "task_data": pa.string(),
        "split": pa.string(),
        **_PLAIN,
        "branch": pa.list_(pa.int64()),
        "reward_parts": _PARTS,
        "start": _OBSERVATION,
        "turns": pa.list_(_TURN),
        "steps": pa.list_(_STEP),
    }
)


def write_episodes(path: Path, episodes: Iterable[Episode], step: int) -> None:
    rows = [_episode_row(episode, step) for episode in episodes]
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path, compression="zstd")


def read_episode_file(path: Path) -> list[Episode]:
    return [_episode(row) for row in pq.read_table(path).to_pylist()]


def _episode_row(episode: Episode, step: int) -> dict[str, Any]:
    return {
        "step": step,
        "task_id": episode.task.id,
        "task_seed": episode.task.seed,
        "task_data": json.dumps(dict(episode.task.data), default=str),
        "split": episode.task.split,
        **{name: getattr(episode, name) for name in _PLAIN},
        "branch": episode.branch,
        "reward_parts": dict(episode.reward_parts),
        "start": episode.start and vars(episode.start),
        "turns": [_turn_row(t, None if t.parent is None else episode.turns[t.parent]) for t in episode.turns],
        "steps": [_step_row(action, result) for action, result in episode.steps],
    }


def _episode(row: dict[str, Any]) -> Episode:
    turns: list[Turn] = []
    for turn in row["turns"]:
        turns.append(_turn(turn, None if turn["parent"] is None else turns[turn["parent"]]))
    return Episode(
        task=Task(row["task_id"], row["task_seed"], json.loads(row["task_data"]), row["split"]),
        **{name: row[name] for name in _PLAIN},
        branch=tuple(row["branch"]),
        reward_parts=dict(row["reward_parts"]),
        start=Observation(**row["start"]) if row["start"] else None,
        turns=tuple(turns),
        steps=tuple((step["action"], _step(step)) for step in row["steps"]),
    )


def _step_row(action: str, step: Step) -> dict[str, Any]:
    reward = (
        {"reward": step.reward}
        if isinstance(step.reward, float)
        else {"reward": None, "reward_parts": step.reward}
    )
    return {**vars(step), **reward, "action": action, "observation": vars(step.observation)}


def _step(row: dict[str, Any]) -> Step:
    reward = dict(row["reward_parts"]) if row["reward"] is None else row["reward"]
    return Step(
        Observation(**row["observation"]), reward, row["done"], row["success"], truncated=row["truncated"]
    )


def _ids_of(turn: Turn | None) -> tuple[int, ...]:
    tokens = turn.reply.tokens if turn else None
    return tokens.prompt_ids + tokens.reply_ids if tokens else ()


def _turn_row(turn: Turn, parent: Turn | None) -> dict[str, Any]:
    kept = common_prefix(parent.messages if parent else (), turn.messages)
    row = {
        **vars(turn),
        "kept_messages": kept,
        "messages": [json.dumps(message, ensure_ascii=False) for message in turn.messages[kept:]],
        "reply": turn.reply.text,
        "stop": turn.reply.stop,
    }
    if tokens := turn.reply.tokens:
        kept = common_prefix(_ids_of(parent), tokens.prompt_ids)
        row |= {**vars(tokens), "kept_ids": kept, "prompt_ids": tokens.prompt_ids[kept:]}
    return row


def _turn(row: dict[str, Any], parent: Turn | None) -> Turn:
    tokens = None
    if row["reply_ids"] is not None:
        tokens = Tokens(
            _ids_of(parent)[: row["kept_ids"]] + tuple(row["prompt_ids"]),
            tuple(row["reply_ids"]),
            tuple(row["logprobs"]),
            None if row["allowed"] is None else tuple(map(tuple, row["allowed"])),
            row["temperature"],
            row["version"],
        )
    kept = parent.messages[: row["kept_messages"]] if parent else ()
    return Turn(
        messages=(*kept, *map(json.loads, row["messages"])),
        reply=Reply(row["reply"], row["stop"], tokens),
        choices=None if row["choices"] is None else tuple(row["choices"]),
        **{name: row[name] for name in ("role", "origin", "parent", "reward", "state")},
    )
