"""What a reply must look like when it is not one of a list of choices: a pattern, a schema or a tool call."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from etude.utils.text import clean_text

Schema = Mapping[str, Any]
# A function's `name`, `description` and `parameters`, as in OpenAI's API.
Tool = Mapping[str, Any]
ToolChoice = Literal["required", "auto", "none", "unconstrained"]
_LIST = (list, tuple)
_ARGUMENT = {"enum": _LIST, "anyOf": _LIST, "description": str}


@dataclass(frozen=True)
class Constraint:
    """`source` is the regular expression, or the JSON of the schema or of the tools.

    Where tools may be called and any other reply must fit a schema, it is an object that has both.
    """

    kind: Literal["regex", "schema"] | ToolChoice
    source: str

    @property
    def tools(self) -> list[Tool]:
        given = [] if self.kind in ("regex", "schema") else json.loads(self.source)
        return given["tools"] if isinstance(given, dict) else given

    @property
    def answer(self) -> Schema | None:
        """The schema of a reply that calls none of the tools."""
        return json.loads(self.source)["answer"] if self.kind == "auto" and self.source[0] == "{" else None

    @property
    def binds(self) -> bool:
        """False where tools are only shown."""
        return self.kind not in ("none", "unconstrained")


def constraint_of(
    choices: Sequence[str] | None,
    regex: str | None,
    schema: Schema | None,
    tools: Sequence[Tool] | None,
    tool_choice: ToolChoice = "required",
) -> Constraint | None:
    if sum([bool(choices), regex is not None, schema is not None or bool(tools)]) > 1:
        raise ValueError("give only one of choices, regex, and a schema or tools")
    if tool_choice not in get_args(ToolChoice):
        raise ValueError(f"tool_choice is {tool_choice!r}, but must be one of {get_args(ToolChoice)}")
    if regex is not None:
        return Constraint("regex", clean_text(regex, "a regex"))
    if schema is not None:
        if not isinstance(schema, Mapping):
            raise TypeError(f"a schema must be a dict, not {type(schema).__name__}")
        if tools and tool_choice == "auto":
            return Constraint("auto", json.dumps({"tools": clean_tools(tools), "answer": schema}))
        if not tools or tool_choice == "none":
            return Constraint("schema", json.dumps(schema))
    return Constraint(tool_choice, json.dumps(clean_tools(tools))) if tools else None


def clean_tools(tools: Sequence[Tool] | None) -> tuple[Tool, ...] | None:
    """Each as a bare function with all three keys, whether or not it came in OpenAI's wrapper."""
    cleaned = []
    for tool in tools or ():
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise TypeError("tools must be a list of dicts, each with a name, a description and parameters")
        name = clean_text(function["name"], "a tool's name")
        description = clean_text(function.get("description") or "", f"the description of {name:.80}")
        parameters = _parameters(function.get("parameters") or {}, f"{name:.80}")
        cleaned.append({"name": name, "description": description, "parameters": parameters})
    return tuple(cleaned) or None


def _parameters(given: object, tool: str) -> Schema:
    """Parquet gives each tool the arguments of all, with no value, so those are taken out."""
    schema = _checked(given, f"the parameters of {tool}", properties=Mapping, required=_LIST)
    properties = {
        key: each if isinstance(each, bool) else _checked(each, f"{tool}'s argument {key!s:.80}", **_ARGUMENT)
        for key, each in schema.get("properties", {}).items()
        if each is not None
    }
    return {"type": "object", "properties": {}, **schema} | {"properties": properties}


def _checked(schema: Any, what: str, **kinds: Any) -> dict[str, Any]:
    """`kinds` are the keywords that prompts and grammars read. A grammar's own compiler checks the rest."""
    if not isinstance(schema, Mapping):
        raise TypeError(f"{what} must be a JSON schema, not {schema!r:.80}")
    for key, kind in kinds.items():
        if schema.get(key) is not None and not isinstance(schema[key], kind):
            raise TypeError(f"{what} cannot have {schema[key]!r:.80} as {key}")
    return {key: value for key, value in schema.items() if value is not None or key not in kinds}
