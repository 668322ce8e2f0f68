"""Samplers that need no model."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from etude.core.calls import ToolCall, dump, parse_json
from etude.core.policy import Answer, Reply, Request

_MAX_DEPTH = 4


class ScriptedSampler:
    """Where there are tools, a script's reply may be a call's `action`."""

    busy = False
    lockstep = True

    def __init__(self, script: Callable[[Request], str]) -> None:
        self._script = script

    def advance(self, requests: Sequence[Request]) -> list[Answer]:
        return [(request, scripted_reply(request, self._script(request))) for request in requests]


def scripted_reply(request: Request, text: str) -> Reply:
    call = ToolCall.parse(text) if request.constraint and request.constraint.tools else None
    return Reply("", tool_calls=(call,)) if call else Reply(text)


def uniform(request: Request) -> str:
    """Each choice or tool is equally likely, and so are words where allowed. Free text is left empty."""
    rng, constraint = random.Random(request.seed), request.constraint
    if constraint and constraint.tools:
        tool = rng.choice(constraint.tools if constraint.kind == "required" else [*constraint.tools, None])
        return ToolCall(tool["name"], _value(tool["parameters"], rng)).action if tool else ""
    if constraint and constraint.kind == "schema":
        return dump(_value(parse_json(constraint.source), rng))
    return rng.choice(request.choices or [""])


def _value(schema: object, rng: random.Random, depth: int = 0) -> Any:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return None
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema.get("const")])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _value(rng.choice(options), rng, depth + 1)
    kind = schema.get("type")
    if kind == "object":
        properties = schema.get("properties", {})
        return {key: _value(properties.get(key), rng, depth + 1) for key in schema.get("required", ())}
    if kind == "array":
        return [_value(schema.get("items"), rng, depth + 1)]
    if kind in ("integer", "number"):
        low = int(schema["minimum"] if "minimum" in schema else min(0, schema.get("maximum", 0)))
        return rng.randint(low, int(schema.get("maximum", low + 9)))
    return rng.random() < 0.5 if kind == "boolean" else ""
