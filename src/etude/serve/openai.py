"""OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from etude.core.calls import dump
from etude.core.constraint import Schema, ToolChoice
from etude.core.policy import Reply
from etude.serve.calls import Answer, Call, Refusal, conversation, usage
from etude.serve.fields import MAX_STOPS, OWN_FIELDS, Body, constrained, field, refuse_others, texts

MAX_REPLIES = 16
_READ = ("messages", "model", "n", "stop", "stream", "stream_options")
_FORM = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
_SAMPLING = ("max_tokens", "max_completion_tokens", "temperature", "seed")
# These are for OpenAI's own records.
_IGNORED = ("user", "metadata", "store", "service_tier", "safety_identifier")
_CACHING = ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")
_NEUTRAL: dict[str, list[Any]] = {
    "top_p": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
}
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "required": "required", "none": "none"}
_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


def read(body: Body) -> Call:
    refuse_others(body, (*_READ, *_FORM, *_SAMPLING, *_IGNORED, *_CACHING, *OWN_FIELDS), _NEUTRAL)
    caps = [field(body, name, int, lambda cap: cap > 0) for name in ("max_completion_tokens", "max_tokens")]
    call = Call(
        messages=conversation(body.get("messages")),
        model=field(body, "model", str) or "",
        max_tokens=caps[0] or caps[1],
        stop=texts(body, "stop", MAX_STOPS),
        temperature=field(body, "temperature", float, lambda value: value == 0 or 1e-4 <= value <= 2),
        seed=field(body, "seed", int),
        n=field(body, "n", int, lambda n: 1 <= n <= MAX_REPLIES) or 1,
        stream=bool(field(body, "stream", bool)),
        with_usage=bool((field(body, "stream_options", dict) or {}).get("include_usage")),
        one_call=field(body, "parallel_tool_calls", bool) is False,
    )
    tools, choice = field(body, "tools", list) or [], body.get("tool_choice") or "auto"
    if any(not isinstance(tool, dict) or tool.get("type") != "function" for tool in tools):
        raise Refusal("'tools' may hold only the type 'function'.", param="tools")
    named = choice.get("function") if isinstance(choice, dict) else None
    only = named.get("name") if isinstance(named, dict) else None
    if not only and str(choice) not in _CHOICES:
        raise Refusal(f"The value of 'tool_choice' is not supported: {choice!r:.80}", param="tool_choice")
    return constrained(call, body, tools, "required" if only else _CHOICES[str(choice)], only, _schema(body))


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


def models(name: str) -> dict[str, object]:
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "etude"}]}


def _schema(body: Body) -> Schema | None:
    form = field(body, "response_format", dict) or {"type": "text"}
    if form.get("type") in ("text", "json_object"):
        return None if form["type"] == "text" else {"type": "object"}
    if form.get("type") == "json_schema" and (
        schema := field(field(form, "json_schema", dict) or {}, "schema", dict)
    ):
        return schema
    raise Refusal("'response_format' must be text, json_object or a json_schema.", param="response_format")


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
