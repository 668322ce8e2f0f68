"""The tools that a record declares, as JSON schemas."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from etude.core.calls import MAX_NESTING, storable, too_deep
from etude.core.constraint import Tool, clean_tools
from etude.data.chats.transcript import Unreadable, filled, objects_in
from etude.data.formats.common import RawRecord, Reading, decoded, key_in

_SCHEMA_KEYS = (
    "parameters",
    "input_schema",
    "inputSchema",
    "args_schema",
    "parametersJsonSchema",
    "parameters_json_schema",
    "parameter_definitions",
    "arguments",
    "args",
    "params",
    "schema",
)
# What a tool returns is never shown to a model, and the rest are options of a provider's.
_READ = {"name", "description", "type", "required", "results", "returns", "output_schema", "outputSchema"}
_READ |= {"title", "allowed_callers", "response", "responses"}
_SPELLINGS = {
    "string": ("str", "text"),
    "integer": ("int", "long"),
    "number": ("float", "double"),
    "boolean": ("bool",),
    "array": ("list", "tuple", "set", "sequence"),
    "object": ("dict", "mapping"),
    "null": ("none",),
}
_TYPES = {name: kind for kind, names in _SPELLINGS.items() for name in (kind, *names)}
_ANNOTATION = re.compile(r"(\w+)(?:\[(.*)\])?((?:,.*)?)", re.DOTALL)
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_KEYWORDS = frozenset({"$defs", "definitions", "patternProperties", "additionalProperties"})
_ENCODER = json.JSONEncoder(default=str, check_circular=False)


def tools_in(given: object, reading: Reading) -> tuple[Tool, ...]:
    """They may show that the record is padded."""
    if not given:
        return ()
    source = given if isinstance(given, str) else _ENCODER.encode(given)
    found = _tools(source, reading.padded and not isinstance(given, str))
    reading.padded |= found.padded
    reading.keys += found.keys
    return found.tools


@lru_cache(maxsize=256)
def _tools(source: str, padded: bool) -> Reading:
    """Records that declare the same tools share one copy."""
    try:
        given = storable(json.loads(source))
    except (ValueError, RecursionError):
        raise Unreadable(f"its tools is not valid JSON: {source!r:.80}") from None
    if too_deep(given):
        raise Unreadable(f"its tools are nested more than {MAX_NESTING} deep")
    reading = Reading(padded)
    try:
        reading.tools = clean_tools([_tool(each, reading) for each in _functions(given, reading)]) or ()
    except TypeError as error:
        raise Unreadable(str(error)) from None
    return reading


def _functions(given: object, reading: Reading) -> Iterator[RawRecord]:
    listed = given if isinstance(given, list) else [] if given is None else [given]
    for entry in objects_in([decoded(each, "tool") for each in listed], "tools"):
        if key := key_in(entry, ("functionDeclarations", "function_declarations")):
            yield from objects_in(entry[key], key)
        elif isinstance(inner := entry.get(key_in(entry, ("function", "toolSpec", "custom")) or ""), dict):
            yield filled(inner)
        elif "name" not in entry and isinstance(kind := entry.get("type"), str) and kind != "function":
            reading.keys.append((f"tools.{kind:.40}", [kind]))
        else:
            yield entry


def _tool(function: RawRecord, reading: Reading) -> Tool:
    key = next((key for key in _SCHEMA_KEYS if function.get(key)), "")
    reading.keys += [(f"tools.{k}", v) for k, v in function.items() if k != key and k not in _READ]
    schema = decoded(function.get(key, {}), key)
    if isinstance(schema, dict) and filled(schema).keys() == {"json"} and key == "inputSchema":
        schema = schema["json"]
    if isinstance(schema, list) and all(isinstance(each, dict) and "name" in each for each in schema):
        schema = _from_arguments({str(each["name"]): {**each, "name": None} for each in schema})
    elif isinstance(schema, dict) and _is_by_name(filled(schema)):
        schema = _from_arguments(filled(schema))
    if isinstance(schema, dict) and isinstance(function.get("required"), list):
        schema = {"required": function["required"], **filled(schema)}
    if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
        reading.padded |= None in properties.values()  # No schema is null, so this was once Parquet.
    parameters = _normal(schema, reading.padded and not isinstance(function.get(key), str))
    return {
        "name": function.get("name"),
        "description": function.get("description"),
        "parameters": parameters,
    }


def _is_by_name(schema: RawRecord) -> bool:
    """xLAM lists the arguments with no schema around them. One of them may be called `type`."""
    if isinstance(inner := schema.get("properties"), dict):
        return isinstance(inner.get("type"), str) and all(isinstance(v, dict) for v in schema.values())
    is_object = str(schema.get("type")).lower() in ("object", "dict")
    if is_object or schema.keys() & _KEYWORDS or "properties" in schema:
        return False
    return bool(schema) and all(isinstance(each, dict) or _kind(each) for each in schema.values())


def _from_arguments(arguments: RawRecord) -> dict[str, object]:
    """An argument is required unless it says otherwise or has a default."""
    properties, required = {}, []
    for name, given in arguments.items():
        each = dict(given) if isinstance(given, dict) else {"type": given}
        optional = each.get("default") is not None or "optional" in str(each.get("type")).lower()
        if each.pop("required") if isinstance(each.get("required"), bool) else not optional:
            required.append(name)
        properties[name] = each
    return {"type": "object", "properties": properties, "required": required}


def _normal(schema: object, padded: bool) -> object:
    """With JSON's names for types, and without the keywords that only other schemas in its column have."""
    if isinstance(schema, list):
        return [_normal(each, padded) for each in schema]
    if not isinstance(schema, dict):
        return schema
    normal: dict[str, object] = {}
    for key, value in schema.items():
        if value is None:
            if key in ("default", "const") and (not padded or _may_be_null(schema, key)):
                normal[key] = None
        elif key in _BY_NAME and isinstance(value, dict):
            normal[key] = {name: _normal(each, padded) for name, each in filled(value).items()}
        elif key == "type" and isinstance(value, str):
            normal |= {k: v for k, v in _kind(value).items() if k == key or not schema.get(k)} or {key: value}
        else:
            normal[key] = _normal(value, padded) if key in _NESTED else value
    return normal


def _may_be_null(schema: RawRecord, key: str) -> bool:
    if key == "const":
        return schema.get("type") == "null"
    options = given if isinstance(given := schema.get("anyOf"), list) else []
    return any("null" in str(each.get("type")) for each in (schema, *options) if isinstance(each, dict))


def _kind(annotation: object) -> dict[str, Any]:
    """The schema for a type as Python or JSON names it, such as `List[int], optional`. Empty if unknown."""
    if not isinstance(annotation, str) or len(annotation) > MAX_NESTING:
        return {}
    if not (found := _ANNOTATION.fullmatch(annotation.strip())):
        return {}
    name, inner = found[1].lower(), found[2]
    if name == "optional":
        return _kind(inner)
    if name not in _TYPES:
        return {}
    items = _kind(inner) if _TYPES[name] == "array" and name != "tuple" else {}
    return {"type": _TYPES[name], **({"items": items} if items else {})}
