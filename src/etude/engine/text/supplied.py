"""The chat templates that Etude supplies: one for a base model, and tools for a template that has none."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from jinja2 import Environment

from etude.core.calls import dump
from etude.core.constraint import Tool

BASE_MODEL = (
    "{% for m in messages %}{{ m['role'] | capitalize }}:\n{{ m['content'] }}"
    "{% if m['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def with_tools(source: str, form: str, writes_calls: bool, takes_parts: bool, thought_key: str) -> str:
    """The template `source`, after a part that rewrites its messages. `form` is `hermes` or `plain`."""
    parts = [_part(name) for name in ("arguments", form, "messages")]
    facts = {"writes_calls": writes_calls, "takes_parts": takes_parts, "thought_key": thought_key}
    return "".join(
        [*(f"{{%- set etude_{key} = {value!r} -%}}\n" for key, value in facts.items()), *parts, source]
    )


def with_defaults(source: Any, arguments: Mapping[str, Any]) -> object:
    """The template `source`, with the values that it takes where a caller gives none."""
    if isinstance(source, Mapping):
        return {name: with_defaults(each, arguments) for name, each in source.items()}
    lines = [
        f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in arguments.items()
        if name.isidentifier()
    ]
    return "".join(lines) + source


def list_tools(tools: Sequence[Tool]) -> str:
    """As the supplied template lists them."""
    environment = Environment()
    environment.filters["tojson"] = dump
    listing = "Tools:{% for tool in tools %}{{ '\\n' + etude_tool(tool) }}{% endfor %}"
    return environment.from_string(_part("hermes") + listing).render(tools=tools)


def _part(name: str) -> str:
    return (resources.files("etude.engine.text") / "templates" / f"{name}.jinja").read_text("utf-8")
