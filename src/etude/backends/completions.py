"""A policy call as the fields of a chat completion, and the completion as a reply."""

import json
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from etude.core.calls import ToolCall, dump, json_in, parse_json
from etude.core.images import in_parts
from etude.core.policy import WHOLE, Message, Reply, Request, Stop
from etude.core.thoughts import has_mark
from etude.engine.text.turn_parser import TurnSyntax
from etude.utils.errors import RunError
from etude.utils.text import clean_text

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion

# OpenAI takes no more. A reply is cut at the others here.
MAX_STOPS = 4
# For the object around a choice, and the code fence that llama.cpp allows around that.
CHOICE_TOKENS = 32
# The reply's cap, under either of its names.
CAP = "cap"
_FENCED = re.compile(r"\s*```(?:json)?\n(.*)```\s*", re.DOTALL)
_WITHHELD = ("content_filter", "refusal", "error", "abort")


def fields_of(request: Request, without: Collection[str] = ()) -> dict[str, object]:
    """`without` names the fields that the server does not take."""
    messages, constraint, room = list(request.messages), request.constraint, request.max_tokens
    fields: dict[str, object] = {"temperature": request.temperature, "seed": request.seed % 2**31}
    fields |= {"stop": list(request.stop[:MAX_STOPS])} if request.stop else {}
    cuts = {
        name: value for name, value in request.truncation._asdict().items() if value != getattr(WHOLE, name)
    }
    fields |= {"extra_body": cuts} if cuts else {}
    if request.choices:
        choice = {"choice": {"type": "string", "enum": list(request.choices)}}
        schema = {"type": "object", "properties": choice, "required": ["choice"]}
        fields["response_format"] = _format({**schema, "additionalProperties": False})
        messages[-1] = _with(messages[-1], f'Reply with {{"choice": ...}}, one of {dump(request.choices)}.')
        room += CHOICE_TOKENS + max(len(json.dumps(choice)) for choice in request.choices)
    elif constraint and constraint.kind == "schema":
        fields["response_format"] = _format(json.loads(constraint.source))
        if "response_format" in without:
            messages[-1] = _with(messages[-1], f"Reply with JSON alone, of this schema: {constraint.source}")
    elif constraint and constraint.kind == "regex":
        messages[-1] = _with(messages[-1], f"Your whole reply must match this regex: {constraint.source}")
    elif constraint and constraint.tools:
        fields["tools"] = [{"type": "function", "function": tool} for tool in constraint.tools]
        fields["tool_choice"] = "auto" if constraint.kind == "unconstrained" else constraint.kind
        if constraint.answer:
            fields["response_format"] = _format(constraint.answer)
    if CAP not in without:
        fields["max_completion_tokens" if "max_tokens" in without else "max_tokens"] = room
    kept = {name: value for name, value in fields.items() if name not in without}
    # Some providers refuse a key that they do not know.
    sent = [
        {key: value for key, value in in_parts(m).items() if key != "reasoning_content"} for m in messages
    ]
    return {"messages": sent, **kept}


def reply_of(completion: "ChatCompletion", request: Request) -> Reply:
    """What a provider withheld is a fault, since it says nothing of what the model would have done."""
    if not getattr(completion, "choices", None):
        raise RunError(f"the endpoint's answer holds no reply: {completion!s:.300}")
    message, reason = completion.choices[0].message, completion.choices[0].finish_reason
    if refusal := getattr(message, "refusal", None):
        raise RunError(f"the endpoint declined to reply: {refusal!r:.200}")
    if reason in _WITHHELD:
        raise RunError(f"the endpoint gave no whole reply: its finish_reason is {reason!r}")
    text, constraint = clean_text(message.content or "", "a reply"), request.constraint
    marked = thought = ""
    if not (constraint and constraint.kind == "regex" and has_mark(constraint.source)):
        marked, thought, text = TurnSyntax().split(text)
    apart = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    thought = clean_text(apart, "a reply").strip() if isinstance(apart, str) else thought
    # A local model does not think under these, so one that imitates the reply must not learn to.
    if request.choices or (constraint and constraint.kind in ("regex", "schema", "required")):
        marked = thought = ""
    if request.choices:
        return Reply(_chosen(text, request.choices))
    if stops := [(text.index(stop), stop) for stop in request.stop if stop in text]:
        place, stop = min(stops)
        return Reply(text[:place], "stop", stop_string=stop, thought=thought, marked_thought=marked)
    if request.constraint and request.constraint.kind == "schema" and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1].strip()
    calls = []
    for entry in message.tool_calls or ():
        if entry.type == "custom":
            raise RunError("the endpoint called a tool that is not a function")
        name, written = entry.function.name, entry.function.arguments or "{}"
        arguments = written if isinstance(written, dict) else parse_json(written)
        if isinstance(arguments, dict):
            calls.append(ToolCall(name, arguments))
        else:  # The model's own mistake, for the environment to answer.
            text += clean_text(f'{{"name": {dump(name)}, "arguments": {written}}}', "a reply")
    return Reply(
        text, _ending(completion, request), tool_calls=tuple(calls), thought=thought, marked_thought=marked
    )


def _ending(completion: "ChatCompletion", request: Request) -> Stop:
    """Servers give `length` for a full context too, and the reply is then short of its cap."""
    if completion.choices[0].finish_reason != "length":
        return "end"
    read, total = (getattr(completion.usage, name, None) for name in ("prompt_tokens", "total_tokens"))
    return "context" if read and total and total - read < request.max_tokens else "length"


def _format(schema: object) -> dict[str, object]:
    strict = {"strict": True} if _is_closed(schema) else {}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **strict}}


def _is_closed(schema: object) -> bool:
    """OpenAI enforces a schema only under `strict`, for which each object must require all its fields."""
    if isinstance(schema, list):
        return all(map(_is_closed, schema))
    if not isinstance(schema, dict):
        return True
    fields = schema.get("properties")
    if schema.get("type") == "object" and not (
        isinstance(fields, dict)
        and schema.get("additionalProperties") is False
        and all(name in schema.get("required", ()) for name in fields)
    ):
        return False
    return all(map(_is_closed, schema.values()))


def _with(message: Message, instruction: str) -> Message:
    return {**message, "content": f"{message.get('content') or ''}\n\n{instruction}"}


def _chosen(text: str, choices: Sequence[str]) -> str:
    given = json_in(text)
    word = str(given.get("choice")) if isinstance(given, dict) else text
    if word in choices:
        return word
    alike = [choice for choice in choices if _bare(choice) == _bare(word)]
    if len(alike) != 1:
        raise RunError(f"the endpoint's reply is none of the choices: {text!r:.200}")
    return alike[0]


def _bare(text: str) -> str:
    """A full stop counts only at the start, as in `.5`."""
    return text.strip(" \n\"'`").rstrip(" .\"'`").casefold()
