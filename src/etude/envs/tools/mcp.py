"""The tools of an MCP server."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from etude.core.calls import dump
from etude.core.constraint import Tool
from etude.core.task import Task
from etude.envs.tools.box import BadCall
from etude.utils.credentials import masked, masked_result, masked_settings
from etude.utils.errors import RunError, UsageError, describe
from etude.utils.extras import need, need_program
from etude.utils.keys import OWN_VARIABLES

_INVALID_PARAMETERS = -32602


@dataclass(frozen=True)
class _McpTool:
    schema: Tool
    send: Callable[[Mapping[str, Any]], str]

    def __call__(self, arguments: Mapping[str, object], task: Task) -> str:
        return self.send(arguments)


class McpServer:
    """`target` is a URL, a Python file or a command. The client runs on a thread of its own.

    A program gets the few variables that the SDK passes on, and those named in `variables`.
    """

    def __init__(self, target: str, variables: Sequence[str] = ()) -> None:
        self._mcp, threads = need("mcp", "mcp"), need("anyio.from_thread", "mcp")
        address = self._address(target, variables)
        self.alive = True
        self.tools: list[_McpTool] = []
        with ExitStack() as stack:
            try:
                self._portal = stack.enter_context(threads.start_blocking_portal())
                self._client = stack.enter_context(
                    self._portal.wrap_async_context_manager(self._mcp.Client(address))
                )
                self._list_tools()
            except Exception as error:
                shown, cause = masked_settings(target, "mcp"), describe(_cause(error))
                advice = "" if address is target else " Name any variables that it needs in env.mcp_env."
                raise RunError(f"the MCP server {shown} did not start: {cause}.{advice}") from None
            self._stack = stack.pop_all()

    def close(self) -> None:
        with suppress(Exception):  # A server that has died cannot be said goodbye to.
            self._stack.close()

    def _address(self, target: str, variables: Sequence[str]) -> object:
        if target.startswith(("http://", "https://")):
            return target
        is_file = target.endswith(".py") and os.path.isfile(target)
        command, *arguments = [sys.executable, target] if is_file else shlex.split(target) or [""]
        return self._mcp.StdioServerParameters(
            command=need_program(command), args=arguments, env={name: _variable(name) for name in variables}
        )

    def _list_tools(self) -> None:
        cursor = None
        while True:
            page = self._portal.call(partial(self._client.list_tools, cursor=cursor))
            for tool in page.tools:
                schema = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
                self.tools.append(_McpTool(schema, partial(self._call, tool.name)))
            if (cursor := page.next_cursor) is None:
                return

    def _call(self, name: str, arguments: Mapping[str, object]) -> str:
        try:
            result = self._portal.call(self._client.call_tool, name, dict(arguments))
        except Exception as error:
            # Subclasses are the client's own reports, of a lost connection or session.
            if type(error) is not self._mcp.MCPError:
                self.alive = False
                raise RunError(f"the MCP server failed: {describe(_cause(error))}") from None
            if getattr(error, "code", None) == _INVALID_PARAMETERS:
                raise BadCall(masked(str(error))) from None
            raise RunError(f"the MCP server failed a call of {name}: {masked(str(error))}") from None
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = dump(result.structured_content)
        return masked_result(f"Error: {text}" if result.is_error and not text.startswith("Error") else text)


def _variable(name: str) -> str:
    if name in OWN_VARIABLES:
        raise UsageError(f"env.mcp_env names {name}, which is Etude's own. Give the server its own key.")
    if name not in os.environ:
        shown = name.partition("=")[0]
        raise UsageError(f"env.mcp_env takes the names of variables that are set, and {shown!r} is not one.")
    return os.environ[name]


def _text_of(part: Any) -> str:
    """What is not text is shown as its kind, with its address if it has one."""
    content = part.resource if part.type == "resource" else part
    if hasattr(content, "text"):
        return content.text
    return f"[{part.type}: {content.uri}]" if hasattr(content, "uri") else f"[{part.type}]"


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
