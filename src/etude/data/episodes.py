"""Episodes as Parquet or JSONL, one row each.

A turn stores only what it adds to its parent, so size is linear in turns: its messages are the parent's
first `kept_messages` and then `messages`, and its prompt is the first `kept_ids` of the parent's prompt
and reply, and then `prompt_ids`. Where a constraint allowed too many tokens to list, `allowed` is null and
`mask_at` points into `masks`, the turn's distinct bit masks, compressed and in base 64.

An image stands in the `images` of the first row that shows it. Everywhere else it is named by its key.
"""

import base64
import json
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etude.core.calls import ToolCall
from etude.core.constraint import Constraint
from etude.core.env import Observation, Step
from etude.core.episode import Episode, Notes, Turn
from etude.core.errors import UsageError
from etude.core.images import with_images
from etude.core.policy import Option, Reply, Tokens, TokenSet, learner_of
from etude.core.sequences import common_prefix
from etude.core.task import Task
from etude.data.album import Album
from etude.data.records import read_records

MAX_MASK_BYTES = 2**20
_IDS, _TEXTS, _PARTS = pa.list_(pa.int32()), pa.list_(pa.string()), pa.map_(pa.string(), pa.float64())
_OBSERVATION = pa.struct(
    {
        "text": pa.string(),
        "choices": _TEXTS,
        **dict.fromkeys(["state", "regex", "schema", "tools", "speaker"], pa.string()),
        "images": _TEXTS,
    }
)
_TURN = pa.struct(
    {
        "role": pa.string(),
        "speaker": pa.string(),
        "at_step": pa.int32(),
        "heard": pa.int32(),
        "origin": pa.string(),
        "parent": pa.int32(),
        "kept_messages": pa.int32(),
        "messages": _TEXTS,
        "reply": pa.string(),
        "tool_calls": _TEXTS,
        "stop": pa.string(),
        "reward": pa.float64(),
        "stats": _PARTS,
        "state": pa.string(),
        "choices": _TEXTS,
        "constraint": pa.struct({"kind": pa.string(), "source": pa.string()}),
        "kept_ids": pa.int32(),
        "prompt_ids": pa.list_(pa.int64()),
        "reply_ids": _IDS,
        "logprobs": pa.list_(pa.float64()),
        "allowed": pa.list_(_IDS),
        "masks": _TEXTS,
        "mask_at": _IDS,
        "temperature": pa.float64(),
        "version": pa.int64(),
        "notes": pa.struct(
            {"pieces": _TEXTS, "trained": _IDS, "advantages": pa.list_(pa.float64()), "value": pa.float64()}
        ),
        "options": pa.list_(pa.struct({"ids": _IDS, "divisor": pa.int32()})),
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
        "stats": _PARTS,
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
        "restarts": _IDS,
        "images": pa.list_(pa.struct({"key": pa.string(), "url": pa.string()})),
    }
)


def write_episodes(path: Path, episodes: Iterable[Episode], step: int) -> None:
    table = _table(episodes, step)
    if path.suffix.lower() == ".parquet":
        pq.write_table(table, path, compression="zstd")
    else:
        path.write_text(_lines(table), encoding="utf-8")


def append_episode(path: Path, episode: Episode) -> None:
    """To a JSONL file, on a line of its own even if the last one was cut short."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        file.write(b"\n" * (file.read(1) not in (b"", b"\n")) + _lines(_table([episode], 0)).encode())


def _table(episodes: Iterable[Episode], step: int) -> pa.Table:
    album = Album()
    return pa.Table.from_pylist([_episode_row(episode, step, album) for episode in episodes], SCHEMA)


def _lines(table: pa.Table) -> str:
    return "".join(json.dumps(row) + "\n" for row in table.to_pylist(maps_as_pydicts="strict"))


def read_episode_file(path: Path) -> list[Episode]:
    episodes, album = [], Album()
    for place, row in read_records(path):
        try:
            episodes.append(episode_in(row, album))
        except (KeyError, TypeError, ValueError, IndexError, zlib.error) as error:
            raise UsageError(f"{place}: this is not one of Etude's episodes ({error!r}).") from None
    return episodes


def _episode_row(episode: Episode, step: int, album: Album) -> dict[str, Any]:
    return {
        "step": step,
        "task_id": episode.task.id,
        "task_seed": episode.task.seed,
        "task_data": json.dumps(dict(episode.task.data), default=str),
        "split": episode.task.split,
        **{name: getattr(episode, name) for name in _PLAIN},
        "branch": episode.branch,
        "reward_parts": dict(episode.reward_parts),
        "start": episode.start and _observation_row(episode.start, album),
        "turns": [
            _turn_row(t, None if t.parent is None else episode.turns[t.parent], album) for t in episode.turns
        ],
        "steps": [_step_row(action, result, album) for action, result in episode.steps],
        "restarts": episode.restarts,
        "images": album.new_entries(),
    }


def episode_in(row: Any, album: Album) -> Episode:
    """`album` has the images of the file's earlier rows."""
    album.read(row.get("images") or ())
    turns: list[Turn] = []
    for turn in row["turns"]:
        turns.append(_turn(turn, None if turn["parent"] is None else turns[turn["parent"]], album))
    return Episode(
        task=Task(row["task_id"], row["task_seed"], json.loads(row["task_data"]), row["split"]),
        **{name: row[name] for name in _PLAIN},
        branch=tuple(row["branch"]),
        reward_parts=dict(row["reward_parts"]),
        start=_observation(row["start"], album) if row["start"] else None,
        turns=tuple(turns),
        steps=tuple((step["action"], _step(step, album)) for step in row["steps"]),
        restarts=tuple(row["restarts"]),
    )


def _observation_row(seen: Observation, album: Album) -> dict[str, Any]:
    nested = {"schema": seen.schema, "tools": seen.tools}
    texts = {key: json.dumps(value) for key, value in nested.items() if value is not None}
    return {**vars(seen), **texts, "images": album.keys_of(seen.images)}


def _observation(row: dict[str, Any], album: Album) -> Observation:
    nested = {key: json.loads(row[key] or "null") for key in ("schema", "tools")}
    return Observation(**{**row, **nested, "images": album.urls_of(row.get("images") or ())})


def _step_row(action: str, step: Step, album: Album) -> dict[str, Any]:
    reward = (
        {"reward": step.reward}
        if isinstance(step.reward, float)
        else {"reward": None, "reward_parts": step.reward}
    )
    return {
        **vars(step),
        **reward,
        "action": action,
        "observation": _observation_row(step.observation, album),
    }


def _step(row: dict[str, Any], album: Album) -> Step:
    reward = dict(row["reward_parts"]) if row["reward"] is None else row["reward"]
    seen, stats = _observation(row["observation"], album), dict(row["stats"])
    return Step(seen, reward, row["done"], row["success"], truncated=row["truncated"], stats=stats)


def _ids_of(turn: Turn | None) -> tuple[int, ...]:
    tokens = turn.reply.tokens if turn else None
    return tokens.prompt_ids + tokens.reply_ids if tokens else ()


def _turn_row(turn: Turn, parent: Turn | None, album: Album) -> dict[str, Any]:
    kept = common_prefix(parent.messages if parent else (), turn.messages)
    row = {
        **vars(turn),
        "kept_messages": kept,
        "messages": [
            json.dumps(with_images(m, album.keys_of(m.get("images", ()))), ensure_ascii=False)
            for m in turn.messages[kept:]
        ],
        "reply": turn.reply.text,
        "tool_calls": [call.action for call in turn.reply.tool_calls],
        "stop": turn.reply.stop,
        "constraint": turn.constraint and vars(turn.constraint),
        "notes": turn.notes and vars(turn.notes),
    }
    if tokens := turn.reply.tokens:
        kept = common_prefix(_ids_of(parent), tokens.prompt_ids)
        row |= {**vars(tokens), "kept_ids": kept, "prompt_ids": tokens.prompt_ids[kept:]}
        row["options"] = tokens.options and [option._asdict() for option in tokens.options]
        if masks := [mask for mask in dict.fromkeys(tokens.allowed or ()) if isinstance(mask, bytes)]:
            sets = tokens.allowed or ()
            row["allowed"] = [None if isinstance(each, bytes) else each for each in sets]
            row["mask_at"] = [masks.index(each) if isinstance(each, bytes) else None for each in sets]
            row["masks"] = [_packed(mask) for mask in masks]
    return row


@lru_cache(maxsize=1024)
def _packed(mask: bytes) -> str:
    return base64.b64encode(zlib.compress(mask)).decode()


@lru_cache(maxsize=1024)
def _unpacked(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(text), MAX_MASK_BYTES)


def _allowed(row: dict[str, Any]) -> tuple[TokenSet, ...]:
    return tuple(
        _unpacked(row["masks"][row["mask_at"][n]]) if ids is None else tuple(ids)
        for n, ids in enumerate(row["allowed"])
    )


def _notes(pieces: list[str], trained: list[int], advantages: list[float], value: float | None) -> Notes:
    return Notes(tuple(pieces), tuple(trained), tuple(advantages), value)


def _turn(row: dict[str, Any], parent: Turn | None, album: Album) -> Turn:
    tokens = None
    if row["reply_ids"] is not None:
        tokens = Tokens(
            _ids_of(parent)[: row["kept_ids"]] + album.with_patches(row["prompt_ids"]),
            tuple(row["reply_ids"]),
            tuple(row["logprobs"]),
            None if row["allowed"] is None else _allowed(row),
            row["temperature"],
            row["version"],
            tuple(Option(tuple(each["ids"]), each["divisor"]) for each in row.get("options") or ()) or None,
            learner_of(row["role"]),
        )
    kept = parent.messages[: row["kept_messages"]] if parent else ()
    return Turn(
        messages=(
            *kept,
            *(with_images(m, album.urls_of(m.get("images", ()))) for m in map(json.loads, row["messages"])),
        ),
        reply=Reply(
            row["reply"], row["stop"], tokens, tuple(filter(None, map(ToolCall.parse, row["tool_calls"])))
        ),
        notes=_notes(**row["notes"]) if row.get("notes") else None,
        stats=dict(row["stats"]),
        constraint=row["constraint"] and Constraint(**row["constraint"]),
        choices=None if row["choices"] is None else tuple(row["choices"]),
        **{name: row[name] for name in ("role", "origin", "parent", "reward", "state")},
        **{name: row[name] for name in ("speaker", "at_step", "heard") if name in row},
    )
