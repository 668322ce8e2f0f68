"""Tools, calls and results in OpenAI's form, rewritten for a chat template."""

from collections.abc import Sequence
from typing import Any

from etude.core.calls import ToolCall, dump, parse_json
from etude.core.constraint import Schema, Tool
from etude.core.policy import Message

_HOW_TO_CALL = 'To call a tool, reply with {"name": NAME, "arguments": {...}}.'
Rewritten = tuple[list[Message], list[Tool]]


def for_tool_template(messages: Sequence[Message], tools: Sequence[Tool]) -> Rewritten:
    """Templates take each tool in a wrapper, and arguments as an object where OpenAI has a string."""

    def adapted(message: Message) -> Message:
        calls = [
            {**entry, "function": {"name": call.name, "arguments": call.arguments}}
            for entry, call in zip(message.get("tool_calls") or (), _calls(message), strict=True)
        ]
        return {**message, "content": message.get("content") or "", "tool_calls": calls} if calls else message

    return [adapted(m) for m in messages], [{"type": "function", "function": tool} for tool in tools]


def for_plain_template(messages: Sequence[Message], tools: Sequence[Tool]) -> Rewritten:
    """The first message lists the tools, a call is a line of JSON, and results come from the user."""
    plain: list[dict[str, Any]] = []
    for message in messages:
        role, text = message["role"], message.get("content") or ""
        if role == "tool":
            role, text = "user", f"Result: {text}"
        text += "\n".join(call.action for call in _calls(message))
        if plain and role == plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\n{text}"
        else:
            plain.append({"role": role, "content": text})
        if images := message.get("images"):
            plain[-1]["images"] = [*plain[-1].get("images", ()), *images]
    if tools:
        listing, first = f"{list_tools(tools)}\n{_HOW_TO_CALL}", plain[0]
        parts = (first["content"], listing) if first["role"] == "system" else (listing, first["content"])
        first["content"] = "\n\n".join(parts)
    return list(plain), []


def list_tools(tools: Sequence[Tool]) -> str:
    lines = ["Tools:"]
    for tool in tools:
        schema = tool["parameters"]
        required, properties = schema.get("required", ()), schema["properties"]
        arguments = [f"{key}{'' if key in required else '?'}: {_type(p)}" for key, p in properties.items()]
        lines.append(f"- {tool['name']}({', '.join(arguments)}) {tool['description']}".rstrip())
        lines += [f"  {key}: {p['description']}" for key, p in properties.items() if _has(p, "description")]
        if "$defs" in schema:
            lines.append(f"  $defs: {dump(schema['$defs'])}")
    return "\n".join(lines)


def _has(schema: Schema | bool, key: str) -> bool:
    return not isinstance(schema, bool) and key in schema


def _type(schema: Schema | bool) -> str:
    rest = {} if isinstance(schema, bool) else dict(schema)
    for key in ("description", "title", "default"):
        rest.pop(key, None)
    if "enum" in rest:
        return " | ".join(map(dump, rest["enum"]))
    return str(rest.get("type", "any")) if rest.keys() <= {"type"} else dump(rest)


def _calls(message: Message) -> list[ToolCall]:
    functions = [entry.get("function", entry) for entry in message.get("tool_calls") or ()]
    arguments = [f.get("arguments") for f in functions]
    return [
        ToolCall(f["name"], (parse_json(given) if isinstance(given, str) else given) or {})
        for f, given in zip(functions, arguments, strict=True)
    ]
