"""A set of tools, and the answer to a call of one."""

import re
from collections.abc import Iterable, Mapping
from typing import Protocol

from etude.core.calls import ToolCall
from etude.core.constraint import Tool
from etude.core.env import Observation, Step, cut, invalid
from etude.core.task import Task
from etude.core.thoughts import without_thought
from etude.utils.errors import UsageError

# About 4,000 tokens, which leaves room in a small model's context.
MAX_RESULT_CHARS = 16_000
_ATTEMPTED_CALL = re.compile(r'\{\s*"name"\s*:|<\|?tool_call|\[TOOL_CALLS]')


class BadCall(Exception):
    """The arguments do not fit the tool."""


class Runnable(Protocol):
    @property
    def schema(self) -> Tool: ...

    def __call__(self, arguments: Mapping[str, object], task: Task) -> str: ...


class Toolbox:
    def __init__(self, tools: Iterable[Runnable], max_result_chars: int = MAX_RESULT_CHARS) -> None:
        self._max_result_chars = max_result_chars
        self.tools: dict[str, Runnable] = {}
        for tool in tools:
            if self.tools.setdefault(tool.schema["name"], tool) is not tool:
                raise UsageError(f"Two tools are named {tool.schema['name']!r}.")

    def observe(self, text: str) -> Observation:
        return Observation(text, tools=[tool.schema for tool in self.tools.values()])

    def read(self, action: str, speech: str) -> ToolCall | None:
        """Plain words stand for a call of the tool `speech`. None for a call that is malformed."""
        said = without_thought(action)
        if call := ToolCall.parse(action) or ToolCall.parse(said):
            return call
        names = list(self.tools[speech].schema["parameters"]["properties"])
        return None if _ATTEMPTED_CALL.search(said) else ToolCall(speech, dict.fromkeys(names[:1], said))

    def run(self, call: ToolCall | None, task: Task) -> str | Step:
        """The tool's result, or the step that tells the agent what was wrong with its call."""
        if call is None:
            problem = "that is not a well-formed tool call"
        elif call.name not in self.tools:
            problem = f"there is no tool {call.name!r:.100}. There are {', '.join(self.tools)}"
        else:
            try:
                return self.tools[call.name](call.arguments, task)
            except BadCall as error:
                problem = f"bad arguments for {call.name}: {error!s:.1000}"
        return invalid(self.observe(f"Error: {problem}."))

    def result(self, text: str) -> Step:
        return Step(self.observe(cut(text, self._max_result_chars)), {}, stats={"tool_calls": 1})
