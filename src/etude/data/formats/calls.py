"""A tool call as a file holds it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from etude.core.calls import ToolCall, dump, parse_json
from etude.data.chats.transcript import Unreadable, filled
from etude.data.formats.common import Reading, decoded, id_in, key_in
from etude.utils.text import clean_text

ARGUMENT_KEYS = ("arguments", "args", "parameters", "input", "params", "kwargs", "tool_input")
NAME_KEYS = ("name", "tool_name", "toolName", "function_name", "tool", "function")
_IDS = ("call_id", "id", "tool_call_id", "toolCallId", "toolUseId")
_READ = frozenset({"type", *NAME_KEYS, *_IDS})
_OPENAI_KEYS = frozenset({"id", "type", "function"})

Calls = tuple[tuple[str | None, ToolCall], ...]


def calls_in(given: object, reading: Reading) -> Calls:
    """One call or a list of them, each with its id. As JSON text they are never padded."""
    if isinstance(given, str):
        given, reading = decoded(given, "tool call"), replace(reading, padded=False)
    return tuple([_call(each, reading) for each in (given if isinstance(given, list) else [given])])


def _call(given: object, reading: Reading) -> tuple[str | None, ToolCall]:
    if usual := _usual(given):
        return usual
    if isinstance(given, str):
        return _call(decoded(given, "tool call"), replace(reading, padded=False))
    if not isinstance(given, dict):
        raise Unreadable("a tool call has no name")
    function = entry = filled(given)
    if isinstance(inner := entry.get("function", entry.get("custom")), dict):
        function = {**entry, **filled(inner), "function": None, "custom": None}
    if not isinstance(name := function.get(key_in(function, NAME_KEYS) or ""), str):
        raise Unreadable("a tool call has no name")
    key = next((key for key in ARGUMENT_KEYS if function.get(key)), "")
    reading.keys += [(k, v) for k, v in function.items() if k != key and k not in _READ and v]
    arguments = function.get(key, {})
    if key == "input" and isinstance(arguments, str) and str(entry.get("type")).startswith("custom"):
        arguments = {key: arguments}
    if isinstance(arguments, dict):
        if (arguments := parse_json(dump(_unpadded_arguments(name, arguments, reading)))) is None:
            raise Unreadable(f"the arguments of {name:.80} hold a number that is not finite")
    elif not isinstance(arguments := decoded(arguments, "call's arguments"), dict):
        raise Unreadable(f"the arguments of {name:.80} are not an object")
    return id_in(entry, *_IDS), ToolCall(clean_text(name, "a name"), arguments)


def _usual(given: Any) -> tuple[str, ToolCall] | None:
    """A quick way for OpenAI's own form."""
    function = given["function"] if type(given) is dict and given.keys() == _OPENAI_KEYS else None
    if type(function) is not dict or len(function) != 2:
        return None
    call_id, name, text = given["id"], function.get("name"), function.get("arguments")
    if not (type(call_id) is type(name) is type(text) is str and (call_id + name).isascii()):
        return None
    return (call_id, ToolCall(name, arguments)) if type(arguments := parse_json(text)) is dict else None


def _unpadded_arguments(name: str, arguments: dict[str, Any], reading: Reading) -> Any:
    schema: Any = next((tool["parameters"] for tool in reading.tools if tool["name"] == name), {})
    return _unpadded(arguments, schema, schema) if reading.padded else arguments


def _unpadded(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """Parquet gives each call the arguments of all, as nulls, and makes floats of integers beside floats.

    A null is known to be the call's own only if the schema requires that argument.
    """
    if isinstance(value, list):
        items = _resolved(schema, root, "items").get("items")
        return [_unpadded(item, items, root) for item in value]
    if not isinstance(value, dict):
        is_whole = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole and _resolved(schema, root, "type").get("type") == "integer" else value
    schema = _resolved(schema, root, "properties")
    listed = properties if isinstance(properties := schema.get("properties"), dict) else {}
    required = names if isinstance(names := schema.get("required"), list) else []
    return {
        key: _unpadded(item, listed.get(key), root)
        for key, item in value.items()
        if item is not None or key in required
    }


def _resolved(schema: object, root: Mapping[str, object], wanted: str) -> Mapping[str, object]:
    """Of a schema and its alternatives, the first that has the `wanted` keyword."""
    if not isinstance(schema, dict):
        return {}
    for each in (schema, *(options if isinstance(options := schema.get("anyOf"), list) else ())):
        if isinstance(each, dict) and isinstance(path := each.get("$ref"), str):
            each = root
            for part in path.split("/")[1:]:
                each = each.get(part) if isinstance(each, dict) else None
        if isinstance(each, dict) and wanted in each:
            return each
    return {}
