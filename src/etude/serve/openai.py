"""OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from etude.core.calls import dump
from etude.core.constraint import Schema, ToolChoice
from etude.core.policy import Reply
from etude.serve.calls import Answer, Call, Refusal, conversation, usage
from etude.serve.fields import (
    MAX_STOPS,
    OWN_FIELDS,
    TRUNCATION,
    Body,
    constrained,
    field,
    refuse_others,
    texts,
    truncation_of,
)

MAX_REPLIES = 16
_READ = ("messages", "model", "n", "stop", "stream", "stream_options")
_FORM = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
_SAMPLING = ("max_tokens", "max_completion_tokens", "temperature", "seed", *TRUNCATION)
# These are for OpenAI's own records, caches and models.
IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "reasoning_effort", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_NEUTRAL: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
}
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "required": "required", "none": "none"}
_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


def read(body: Body) -> Call:
    refuse_others(body, (*_READ, *_FORM, *_SAMPLING, *IGNORED, *OWN_FIELDS), _NEUTRAL)
    caps = [field(body, name, int, lambda cap: cap > 0) for name in ("max_completion_tokens", "max_tokens")]
    call = Call(
        messages=conversation(body.get("messages")),
        model=field(body, "model", str) or "",
        max_tokens=caps[0] or caps[1],
        stop=texts(body, "stop", MAX_STOPS),
        temperature=temperature_of(body),
        truncation=truncation_of(body),
        seed=field(body, "seed", int),
        n=field(body, "n", int, lambda n: 1 <= n <= MAX_REPLIES) or 1,
        stream=bool(field(body, "stream", bool)),
        with_usage=bool((field(body, "stream_options", dict) or {}).get("include_usage")),
        one_call=field(body, "parallel_tool_calls", bool) is False,
    )
    schema = schema_of(field(body, "response_format", dict) or {"type": "text"}, "response_format")
    return constrained(call, body, functions_of(body), *choice_of(body.get("tool_choice")), schema)


def temperature_of(body: Body) -> float | None:
    return field(body, "temperature", float, lambda value: value == 0 or 1e-4 <= value <= 2)


def functions_of(body: Body) -> list[Body]:
    tools = field(body, "tools", list) or []
    if any(not isinstance(tool, dict) or tool.get("type") != "function" for tool in tools):
        raise Refusal("'tools' may hold only the type 'function'.", param="tools")
    return tools


def choice_of(given: object) -> tuple[ToolChoice, object]:
    """With the name of the one tool that must be called, if there is one."""
    named = given.get("function") if isinstance(given, dict) else None
    if only := named.get("name") if isinstance(named, dict) else None:
        return "required", only
    if str(given or "auto") not in _CHOICES:
        raise Refusal(f"The value of 'tool_choice' is not supported: {given!r:.80}", param="tool_choice")
    return _CHOICES[str(given or "auto")], None


def whole(name: str, call: Call, answers: Sequence[Answer]) -> dict[str, Any]:
    choices = []
    for index, answer in enumerate(answers):
        calls = _calls(answer)
        message: dict[str, Any] = {
            "role": "assistant",
            "content": answer.reply.text or (None if calls else ""),
        }
        message |= answer.reply.reasoning | ({"tool_calls": calls} if calls else {})
        choices.append(
            {"index": index, "message": message, "finish_reason": _reason(answer), "logprobs": None}
        )
    return {**_head(name, call, "chat.completion"), "choices": choices, "usage": _usage(answers)}


def opening(name: str, call: Call) -> Iterator[str]:
    return (_chunk(name, call, index, {"role": "assistant", "content": ""}) for index in range(call.n))


def more(name: str, call: Call, index: int, sent: Reply, now: Reply) -> Iterator[str]:
    if thought := now.thought[len(sent.thought) :]:
        yield _chunk(name, call, index, {"reasoning_content": thought})
    if text := now.text[len(sent.text) :]:
        yield _chunk(name, call, index, {"content": text})


def closing(name: str, call: Call, answers: Sequence[Answer]) -> Iterator[str]:
    for index, answer in enumerate(answers):
        for number, entry in enumerate(_calls(answer)):
            yield _chunk(name, call, index, {"tool_calls": [{"index": number, **entry}]})
        yield _chunk(name, call, index, {}, _reason(answer))
    if call.with_usage:
        yield _event({**_head(name, call, "chat.completion.chunk"), "choices": [], "usage": _usage(answers)})
    yield "data: [DONE]\n\n"


def error(refusal: Refusal) -> dict[str, Any]:
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def error_event(refusal: Refusal) -> str:
    return _event(error(refusal))


def model(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "etude"}


def models(name: str) -> dict[str, object]:
    return {"object": "list", "data": [model(name)]}


def schema_of(form: Body, param: str) -> Schema | None:
    if form.get("type") in ("text", "json_object"):
        return None if form["type"] == "text" else {"type": "object"}
    if form.get("type") == "json_schema" and (
        schema := field(field(form, "json_schema", dict) or {}, "schema", dict)
    ):
        return schema
    raise Refusal(f"'{param}' must be text, json_object or a json_schema.", param=param)


def _calls(answer: Answer) -> list[dict[str, object]]:
    return [
        {"id": name, "type": "function", "function": {"name": call.name, "arguments": dump(call.arguments)}}
        for name, call in zip(answer.ids, answer.reply.tool_calls, strict=True)
    ]


def _reason(answer: Answer) -> str:
    return "tool_calls" if answer.ids else "length" if answer.reply.stop in ("length", "context") else "stop"


def _usage(answers: Sequence[Answer]) -> dict[str, int]:
    prompt, written = usage(answers)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


def _head(name: str, call: Call, kind: str) -> dict[str, object]:
    return {"id": name, "object": kind, "created": int(time.time()), "model": call.model}


def _chunk(name: str, call: Call, index: int, delta: dict[str, Any], reason: str | None = None) -> str:
    choice = {"index": index, "delta": delta, "finish_reason": reason}
    return _event({**_head(name, call, "chat.completion.chunk"), "choices": [choice]})


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"
