"""The checks of a request's fields that the protocols share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from etude.core.constraint import Schema, Tool, ToolChoice, clean_tools, constraint_of
from etude.core.policy import Truncation
from etude.serve.calls import Call, Refusal
from etude.utils.text import clean_choices

T = TypeVar("T")
Body = Mapping[str, Any]
MAX_STOPS, MAX_CHOICES = 16, 1000
# All protocols take these two as well, for a policy that was trained under them.
OWN_FIELDS = ("choices", "regex")
TRUNCATION = Truncation._fields


def field(
    body: Body, name: str, kind: type[T], valid: Callable[[T], object] = lambda value: True
) -> T | None:
    value = body.get(name)
    value = float(value) if kind is float and type(value) is int and abs(value) < 2**53 else value
    if value is not None and (type(value) is not kind or not valid(value)):
        raise Refusal(f"The value of '{name}' is not valid: {value!r:.80}", param=name)
    return value


def refuse_others(body: Body, known: Collection[str], neutral: Mapping[str, Sequence[Any]]) -> None:
    """`neutral` has the fields that are taken only with a value that changes nothing."""
    for name, value in body.items():
        if value is not None and name not in known and value not in neutral.get(name, ()):
            but = f" other than {neutral[name][0]!r}" if name in neutral else ""
            raise Refusal(f"'{name:.80}'{but} is not supported.", param=name, code="unsupported_parameter")


def truncation_of(body: Body) -> Truncation:
    """vLLM's clients send a `top_k` of -1 for all."""
    return Truncation(
        max(field(body, "top_k", int, lambda k: -1 <= k < 2**31) or 0, 0),
        field(body, "top_p", float, lambda p: 0 < p <= 1) or 1.0,
        field(body, "min_p", float, lambda p: 0 <= p <= 1) or 0.0,
    )


def texts(body: Body, name: str, most: int) -> tuple[str, ...]:
    given = [body[name]] if isinstance(body.get(name), str) else field(body, name, list) or []
    if len(given) > most or not all(isinstance(text, str) and text for text in given):
        raise Refusal(f"'{name}' must hold at most {most} strings that are not empty.", param=name)
    return clean_choices(given) or ()


def constrained(
    call: Call, body: Body, tools: Sequence[Any], choice: ToolChoice, only: object, schema: Schema | None
) -> Call:
    """`only` names the one tool that must be called."""
    try:
        offered: list[Tool] = [tool for tool in clean_tools(tools) or () if only in (None, tool["name"])]
        if not offered and choice == "required":
            raise Refusal("'tool_choice' asks for a tool that 'tools' does not have.", param="tool_choice")
        choices = texts(body, "choices", MAX_CHOICES) or None
        constraint = constraint_of(choices, field(body, "regex", str), schema, offered, choice)
    except TypeError as error:
        raise Refusal(f"'tools' or the reply's format cannot be read: {error}.", param="tools") from None
    except ValueError:
        raise Refusal("Give only one of 'choices', 'regex', and 'tools' or a JSON format.") from None
    return replace(call, choices=choices, constraint=constraint)
