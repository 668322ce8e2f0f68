"""The columns of a stored episode, and a check that a row has their types."""

import math
from itertools import chain
from typing import Any

import pyarrow as pa

from etude.utils.text import clean_text

_IDS, _TEXTS, _PARTS = pa.list_(pa.int32()), pa.list_(pa.string()), pa.map_(pa.string(), pa.float64())
_OBSERVATION = pa.struct(
    {
        "text": pa.string(),
        "choices": _TEXTS,
        **dict.fromkeys(["state", "regex", "schema", "tools", "speaker", "messages"], pa.string()),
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
        "thought": pa.string(),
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
PLAIN_COLUMNS = {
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
        **PLAIN_COLUMNS,
        "branch": pa.list_(pa.int64()),
        "reward_parts": _PARTS,
        "start": _OBSERVATION,
        "turns": pa.list_(_TURN),
        "steps": pa.list_(_STEP),
        "restarts": _IDS,
        "images": pa.list_(pa.struct({"key": pa.string(), "url": pa.string()})),
    }
)
# The fields that have a value in every row that Etude writes.
_REQUIRED = {
    *("task_id", "task_seed", "task_data", "split", *PLAIN_COLUMNS.keys() - {"error"}),
    *(f"turns.{name}" for name in ("role", "origin", "reply", "stop", "reward", "state", "kept_messages")),
    *("turns.constraint.kind", "turns.constraint.source", "steps.action"),
}


def check_row(row: object) -> None:
    """JSONL has no types of its own. Fields that older files lack may be absent. Raises ValueError."""
    _check([row], pa.struct(SCHEMA), "")


def _check(values: list[Any], kind: pa.DataType, name: str) -> None:
    """`values` are all that the row has under `name`, so that a turn's tokens are checked in one go."""
    found, types = set(map(type, values)), pa.types
    if types.is_struct(kind) and found <= {dict}:
        for field in kind:
            inner = f"{name}.{field.name}".lstrip(".")
            given = [value[field.name] for value in values if field.name in value]
            _check([v for v in given if v is not None or inner in _REQUIRED], field.type, inner)
    elif types.is_map(kind) and found <= {dict, list}:
        pairs = [dict(value) for value in values]
        _check([key for each in pairs for key in each], kind.key_type, name)
        _check([item for each in pairs for item in each.values()], kind.item_type, name)
    elif types.is_list(kind) and found <= {list}:
        items = list(chain.from_iterable(values))
        gaps = name == "turns.mask_at" or (name == "turns.allowed" and types.is_list(kind.value_type))
        _check([item for item in items if item is not None] if gaps else items, kind.value_type, name)
    elif not _fit(values, found, kind, name):
        raise ValueError(f"{name or 'it'} holds a value of the wrong kind")


def _fit(values: list[Any], found: set[type], kind: pa.DataType, name: str) -> bool:
    if pa.types.is_integer(kind):
        limit = 2 ** (kind.bit_width - 1)
        return found <= {int} and -limit <= min(values, default=0) and max(values, default=0) < limit
    if pa.types.is_floating(kind):
        exact = int not in found or all(type(v) is not int or abs(v) <= 2**53 for v in values)
        return found <= {int, float} and exact and ("reward" not in name or all(map(math.isfinite, values)))
    if pa.types.is_string(kind):
        return found <= {str} and all(text == clean_text(text, name) for text in values)
    return pa.types.is_boolean(kind) and found <= {bool}
