"""A tool's JSON schema in the few keywords that chat templates read, and what a grammar asks of one."""

from collections.abc import Mapping
from typing import Any

from etude.core.constraint import Schema

# Definitions that refer to each other can stand for a schema of exponential size.
MAX_INLINED = 64
_DEFINITIONS = ("$defs", "definitions")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_IMPLIED = {"properties": "object", "items": "array"}


def inlined(root: Schema) -> dict[str, Any]:
    """Each `$ref` is replaced by its target, and what may be null is its other type and `nullable`.

    A definition within itself is a bare object, as is every one after `MAX_INLINED`.
    """
    left = MAX_INLINED

    def inline(schema: object, within: tuple[str, ...]) -> Any:
        nonlocal left
        if not isinstance(schema, Mapping):
            return schema
        rest = {key: value for key, value in schema.items() if key not in ("$ref", *_DEFINITIONS)}
        if isinstance(reference := schema.get("$ref"), str):
            left -= 1
            if reference in within or left < 0:
                return {"type": "object", **rest}
            return inline({**target_of(reference, root), **rest}, (*within, reference))
        for key, value in rest.items():
            if key == "properties" and isinstance(value, Mapping):
                rest[key] = {name: inline(each, within) for name, each in value.items()}
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
                rest[key] = [inline(each, within) for each in value]
            elif key in ("items", "additionalProperties"):
                rest[key] = inline(value, within)
        return _unwrapped(rest)

    return inline(root, ())


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := schema.get(key), list) and all(isinstance(o, dict) for o in options):
            others = [option for option in options if option.get("type") != "null"]
            rest = {name: value for name, value in schema.items() if name != key}
            rest |= {"nullable": True} if len(others) < len(options) else {}
            if len(others) == 1:
                schema = {**others[0], **rest}
            elif others and key != "allOf" and all(isinstance(o.get("enum"), list) for o in others):
                schema = {"enum": [word for option in others for word in option["enum"]], **rest}
    if isinstance(kinds := schema.get("type"), list) and len(kinds) == 2 and "null" in kinds:
        schema = {**schema, "type": kinds[1 - kinds.index("null")], "nullable": True}
    if "const" in schema:
        schema = {"enum": [schema.pop("const")], **schema}
    if isinstance(words := schema.get("enum"), list):
        types = {_TYPES.get(type(word)) for word in words if word is not None}
        schema = {"type": types.pop(), **schema} if len(types) == 1 and None not in types else schema
    return schema


def target_of(reference: str, root: Schema) -> Schema:
    """Empty, which allows anything, for a reference that leads nowhere."""
    found: Any = root if reference.startswith("#") else None
    for key in reference.split("/")[1:]:
        found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The schemas of which a value must fit one. Each has one `type`, or a `const`."""
    found: list[Schema] = []
    waiting, followed = [schema], set()
    while waiting:
        each = waiting.pop(0)
        if not isinstance(each, Mapping):
            if each:  # The schema `true` allows anything.
                waiting.append({})
            continue
        rest = {key: value for key, value in each.items() if key not in ("anyOf", "oneOf", "allOf", "$ref")}
        options = each.get("anyOf") or each.get("oneOf") or each.get("allOf")
        if rest.pop("nullable", None) is True:
            found.append({"type": "null"})
        if isinstance(reference := each.get("$ref"), str):
            waiting += [] if reference in followed else [{**target_of(reference, root), **rest}]
            followed.add(reference)
        elif isinstance(options, list) and (len(options) == 1 or "allOf" not in each):
            waiting += [{**rest, **option} if isinstance(option, Mapping) else option for option in options]
        elif isinstance(words := each.get("enum"), list):
            found += [{"const": word} for word in words]
        elif isinstance(kinds := each.get("type"), list):
            found += [{**rest, "type": kind} for kind in kinds]
        elif each.keys() & {"type", "const"}:
            found.append(each)
        else:
            kinds = [kind for key, kind in _IMPLIED.items() if key in each] or _ALL_TYPES
            found += [{**each, "type": kind} for kind in kinds]
    return found


def type_of(alternative: Schema) -> str | None:
    if "const" in alternative:
        return "null" if alternative["const"] is None else _TYPES.get(type(alternative["const"]))
    return str(alternative["type"])


def is_text(schema: object, root: Schema) -> bool:
    """Whether an argument is a string, when it is given at all."""
    return {type_of(each) for each in alternatives(schema, root)} - {"null"} == {"string"}
