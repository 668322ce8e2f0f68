"""`etude play`: a person at the terminal is the policy."""

import shlex
import sys
from collections.abc import Sequence
from typing import TextIO

from etude.agents.settings import AgentSettings
from etude.collect.request import RolloutRequest
from etude.collect.runner import Runner
from etude.collect.scripted import ScriptedSampler
from etude.config.raw import RawSettings
from etude.config.resolve import resolve
from etude.core.calls import ToolCall, dump, parse_json
from etude.core.constraint import Tool
from etude.core.env import EnvHandle, Observation, reward_parts
from etude.core.episode import Episode
from etude.core.policy import Policy, Request
from etude.data.tasks.sources import for_collecting
from etude.engine.text.schemas import is_text
from etude.engine.text.supplied import list_tools
from etude.utils.errors import RunError
from etude.utils.text import printable_lines

_QUIT = "\0"


def play_in_terminal(overrides: RawSettings, screen: TextIO) -> Episode:
    """One episode of a training task, which `seed` picks."""
    recipe = resolve({}, overrides)
    task = for_collecting(recipe.tasks()).training(0, recipe.seed)

    def show(text: str, end: str = "\n") -> None:
        print(printable_lines(text), end=end, file=screen, flush=True)

    async def person(env: EnvHandle, policy: Policy) -> None:
        tools = None
        while not env.done:
            seen = env.observation
            show("\n".join([seen.text, *_help(seen, tools)]))
            tools = seen.tools
            reply = await policy([{"role": "user", "content": seen.text}], choices=seen.choices)
            if reply.text == _QUIT:
                return
            step = await env.step(_as_call(reply.text, seen.tools or ()))
            if paid := [f"{name} {value:+g}" for name, value in reward_parts(step).items() if value]:
                show(f"({', '.join(paid)})")
        show(env.observation.text)

    def read(request: Request) -> str:
        choices = request.choices or ()
        while True:
            show("> ", end="")
            if not (line := sys.stdin.readline()):
                show("")
                return _QUIT
            typed = line.strip()
            if not choices or typed in choices:
                return typed.replace("\\n", "\n") if not choices and not typed.startswith("{") else typed
            if _numbered(choices) and typed.isdecimal() and 1 <= int(typed[:9]) <= len(choices):
                return choices[int(typed) - 1]
            show("That is not one of the choices.")

    with Runner(recipe.env, AgentSettings.around(person, {"name": "person"}, "agent", skip=2)) as runner:
        runner.check([task])
        (episode,) = runner.play([RolloutRequest(task, 0)], ScriptedSampler(read))
    if episode.failed:
        raise RunError(f"The episode failed: {episode.error}")
    return episode


def _numbered(choices: Sequence[str]) -> bool:
    return not any(choice.isdecimal() for choice in choices)


def _help(seen: Observation, known_tools: Sequence[Tool] | None) -> list[str]:
    if seen.choices and _numbered(seen.choices):
        return [f"{n:>3}. {choice}" for n, choice in enumerate(seen.choices, 1)]
    if seen.choices:
        return [f"Choices: {', '.join(seen.choices)}"]
    if seen.tools and seen.tools != known_tools:
        return [list_tools(seen.tools), "Type a tool's name and its arguments, in order or as key=value."]
    return [f"Reply with JSON that fits: {dump(seen.schema)}"] if seen.schema else []


def _as_call(line: str, tools: Sequence[Tool]) -> str:
    """`search "two words" limit=3` as a call. Anything else is passed on as it is."""
    name, _, rest = line.partition(" ")
    properties = next((tool["parameters"]["properties"] for tool in tools if tool["name"] == name), None)
    if properties is None:
        return line
    keys = list(properties)
    try:
        whole = len(keys) == 1 and not rest.startswith(('"', f"{keys[0]}="))
        given = [rest] if whole and rest else shlex.split(rest)
    except ValueError:
        return line
    arguments: dict[str, object] = {}
    for n, word in enumerate(given):
        key, _, value = word.partition("=")
        if key not in properties:
            key, value = keys[n] if n < len(keys) else f"argument {n + 1}", word
        parsed = None if is_text(properties.get(key, {}), {}) else parse_json(value)
        arguments[key] = value if parsed is None else parsed
    return ToolCall(name, arguments).action
