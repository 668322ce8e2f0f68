"""An episode as a row of a table, and back.

A turn stores only what it adds to its parent, so size is linear in turns: its messages are the parent's
first `kept_messages` and then `messages`, and its prompt is the first `kept_ids` of the parent's prompt
and reply, and then `prompt_ids`. Where a constraint allowed too many tokens to list, `allowed` is null and
`mask_at` points into `masks`, the turn's distinct bit masks, compressed and in base 64.

An image stands in the `images` of the first row that shows it. Everywhere else it is named by its key.
"""

import base64
import json
import zlib
from functools import lru_cache
from typing import Any

from etude.core.calls import ToolCall, storable, too_deep
from etude.core.constraint import Constraint, constraint_of
from etude.core.env import Observation, Step
from etude.core.episode import Episode, Notes, Turn
from etude.core.images import with_images
from etude.core.policy import Message, Option, Reply, Tokens, TokenSet, learner_of
from etude.core.task import Task
from etude.core.token_ids import Ids
from etude.data.episodes.image_store import ImageStore
from etude.data.episodes.schema import PLAIN_COLUMNS, check_row
from etude.utils.sequences import common_prefix

MAX_MASK_BYTES = 2**20
# Messages and tokens that an episode's turns take from their parents, each of which costs a pointer.
MAX_KEPT = 2**27


def row_of(episode: Episode, step: int, images: ImageStore) -> dict[str, object]:
    return {
        "step": step,
        "task_id": episode.task.id,
        "task_seed": episode.task.seed,
        "task_data": json.dumps(dict(episode.task.data), default=str),
        "split": episode.task.split,
        **{name: getattr(episode, name) for name in PLAIN_COLUMNS},
        "branch": episode.branch,
        "reward_parts": dict(episode.reward_parts),
        "start": episode.start and _observation_row(episode.start, images),
        "turns": [
            _turn_row(t, None if t.parent is None else episode.turns[t.parent], images) for t in episode.turns
        ],
        "steps": [_step_row(action, result, images) for action, result in episode.steps],
        "restarts": episode.restarts,
        "images": images.new_entries(),
    }


def episode_in(row: Any, images: ImageStore) -> Episode:
    """`images` has the images of the file's earlier rows. Raises ValueError."""
    try:
        check_row(row)
        return _episode(row, images)
    except (LookupError, TypeError, ValueError, RecursionError, zlib.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"this is not one of Etude's episodes ({cause:.200})") from None


def _episode(row: dict[str, Any], images: ImageStore) -> Episode:
    kept = sum(abs(turn["kept_messages"] or 0) + abs(turn.get("kept_ids") or 0) for turn in row["turns"])
    if kept > MAX_KEPT:
        raise ValueError(f"its prompts add up to over {MAX_KEPT:,} messages and tokens")
    images.read(row.get("images") or ())
    turns: list[Turn] = []
    for turn in row["turns"]:
        if turn["parent"] is not None and not 0 <= turn["parent"] < len(turns):
            raise ValueError("a turn's parent is not an earlier turn")
        turns.append(_turn(turn, None if turn["parent"] is None else turns[turn["parent"]], images))
    return Episode(
        task=Task(row["task_id"], row["task_seed"], _object(row["task_data"], "task_data"), row["split"]),
        **{name: row[name] for name in PLAIN_COLUMNS},
        branch=tuple(row["branch"]),
        reward_parts=dict(row["reward_parts"]),
        start=_observation(row["start"], images) if row["start"] else None,
        turns=tuple(turns),
        steps=tuple((step["action"], _step(step, images)) for step in row["steps"]),
        restarts=tuple(row["restarts"]),
    )


def _observation_row(seen: Observation, images: ImageStore) -> dict[str, object]:
    nested = {"schema": seen.schema, "tools": seen.tools, "messages": seen.messages or None}
    texts = {key: None if value is None else json.dumps(value) for key, value in nested.items()}
    return {**vars(seen), **texts, "images": images.keys_of(seen.images)}


def _observation(row: dict[str, Any], images: ImageStore) -> Observation:
    nested = {key: json.loads(row.get(key) or "null") for key in ("schema", "tools", "messages")}
    return Observation(**{**row, **nested, "images": images.urls_of(row.get("images") or ())})


def _step_row(action: str, step: Step, images: ImageStore) -> dict[str, object]:
    row = {**vars(step), "action": action, "observation": _observation_row(step.observation, images)}
    return row if isinstance(step.reward, float) else row | {"reward": None, "reward_parts": step.reward}


def _step(row: dict[str, Any], images: ImageStore) -> Step:
    reward = dict(row["reward_parts"]) if row["reward"] is None else row["reward"]
    seen, stats = _observation(row["observation"], images), dict(row["stats"])
    return Step(seen, reward, row["done"], row["success"], truncated=row["truncated"], stats=stats)


def _ids_of(turn: Turn | None) -> Ids:
    tokens = turn.reply.tokens if turn else None
    return tokens.prompt_ids + tokens.reply_ids if tokens else ()


def _turn_row(turn: Turn, parent: Turn | None, images: ImageStore) -> dict[str, object]:
    kept = common_prefix(parent.messages if parent else (), turn.messages)
    row = {
        **vars(turn),
        "kept_messages": kept,
        "messages": [
            json.dumps(with_images(m, images.keys_of(m.get("images", ()))), ensure_ascii=False)
            for m in turn.messages[kept:]
        ],
        "thought": turn.reply.thought,
        "reply": turn.reply.text,
        "tool_calls": [call.action for call in turn.reply.tool_calls],
        "stop": turn.reply.stop,
        "constraint": turn.constraint and vars(turn.constraint),
        "notes": turn.notes and vars(turn.notes),
    }
    if tokens := turn.reply.tokens:
        kept = common_prefix(_ids_of(parent), tokens.prompt_ids)
        row |= {**vars(tokens), "kept_ids": kept, "prompt_ids": list(tokens.prompt_ids[kept:])}
        row |= {"reply_ids": list(tokens.reply_ids), "logprobs": list(tokens.logprobs)}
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


def _object(text: str, what: str) -> dict[str, object]:
    if not isinstance(value := json.loads(text), dict) or too_deep(value):
        raise ValueError(f"{what} is not a JSON object")
    return value


def _message(text: str, images: ImageStore) -> Message:
    message = storable(_object(text, "a message"))
    return with_images(message, images.urls_of(message.get("images", ())))


def _constraint(kind: Any, source: str) -> Constraint | None:
    if kind in ("regex", "schema"):
        return Constraint(kind, source)
    return constraint_of(None, None, None, storable(json.loads(source)), kind)


def _turn(row: dict[str, Any], parent: Turn | None, images: ImageStore) -> Turn:
    tokens = None
    if row["reply_ids"] is not None:
        tokens = Tokens(
            _ids_of(parent)[: row["kept_ids"]] + images.with_patches(row["prompt_ids"]),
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
        messages=(*kept, *(_message(text, images) for text in row["messages"])),
        reply=Reply(
            row["reply"],
            row["stop"],
            tokens,
            tuple(filter(None, map(ToolCall.parse, row["tool_calls"]))),
            thought=row.get("thought") or "",
        ),
        notes=_notes(**row["notes"]) if row.get("notes") else None,
        stats=dict(row["stats"]),
        constraint=None if row["constraint"] is None else _constraint(**row["constraint"]),
        choices=None if row["choices"] is None else tuple(row["choices"]),
        **{name: row[name] for name in ("role", "origin", "parent", "reward", "state")},
        **{name: row[name] for name in ("speaker", "at_step", "heard") if name in row},
    )
