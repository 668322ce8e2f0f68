"""Tools that a system prompt lists, in the wording of Hermes, Qwen, Glaive or ToolACE.

The list and the sentences on how to write a call are taken out, since a model's template has its own.
"""

import re
from contextlib import suppress
from functools import lru_cache

from etude.core.calls import read_json_at
from etude.data.chats.transcript import Unreadable
from etude.data.formats.common import literal

_HERMES_SENTENCES = re.compile(
    r"(?:# Tools\s+)?You may call one or more functions to assist with the user query\.\s*"
    r"|You are provided with function signatures within <tools> ?</tools> XML tags[.:]\s*"
    r"|Here are the available tools:\s*"
    r"|Use the following pydantic model json schema for each tool call you will make:.{0,400}?(?=For each)"
    r"|For each function call,? return a json object with function name and arguments within "
    r"<tool_call> ?</tool_call> XML tags[^<]{0,40}(?:<tool_call>.{0,400}?</tool_call>)?",
    re.DOTALL | re.IGNORECASE,
)
_GLAIVE = re.compile(r" with access to the following functions\. Use them if required -\s*")
_TOOLACE = "Here is a list of functions in JSON format that you can invoke:"
_TOOLACE_SENTENCES = re.compile(
    r"\.?\s*Should you decide to return the function call\(s\)[.,]\s*Put it in the format of "
    r"\[func1\(params_name=[^\]]{0,200}\]\s*(?:NO other text MUST be included\.)?"
)
_SPACE = re.compile(r"[\s,]*")


def lists_tools(system: str) -> bool:
    return "</tools>" in system or _TOOLACE in system or "Use them if required -" in system


@lru_cache(maxsize=256)
def tools_listed(system: str) -> tuple[str, list[object]]:
    """What remains of the prompt, and the tools. A prompt in other words stays as it is."""
    with suppress(ValueError):
        if glaive := _GLAIVE.search(system):
            tools, end = _values(system, glaive.end())
            return f"{system[: glaive.start()]}.\n{system[end:]}".strip(), tools
        before, found, after = system.partition(_TOOLACE)
        if found:
            tools, end = _values(after, 0)
            if sentences := _TOOLACE_SENTENCES.match(after, end):
                return (before + after[sentences.end() :]).strip(), tools
        elif "<tool_call>" in system:
            before, found, after = _HERMES_SENTENCES.sub("", system).partition("<tools>")
            listed, _, after = after.partition("</tools>")
            if found and "<tool_call>" not in before + after:
                return f"{before.strip()}\n{after.strip()}".strip(), _hermes_tools(listed)
    return system, []


def _hermes_tools(text: str) -> list[object]:
    with suppress(ValueError):
        tools, end = _values(text, 0)
        if end == len(text):
            return tools
    return listed if isinstance(listed := literal(text), list) else [listed]


def _values(text: str, start: int) -> tuple[list[object], int]:
    """The JSON objects that follow each other from `start`, or are listed there, and where they end."""
    values: list[object] = []
    while text.startswith(("{", "["), start := _skip(text, start)):
        value, start = read_json_at(text, start)
        values += value if isinstance(value, list) else [value]
    if not values:
        raise Unreadable("it lists no tools")
    return values, start


def _skip(text: str, start: int) -> int:
    return space.end() if (space := _SPACE.match(text, start)) else start
