"""Anthropic's messages."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from etude.core.constraint import ToolChoice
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

_READ = ("messages", "system", "model", "max_tokens", "stop_sequences", "stream", "temperature")
_FORM = ("tools", "tool_choice", "output_config", "thinking")
_IGNORED = ("metadata", "cache_control", "service_tier", "inference_geo", "context_management")
_NEUTRAL: dict[str, list[Any]] = {"speed": ["standard"]}
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_REASONS = {
    "end": "end_turn",
    "stop": "stop_sequence",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


def read(body: Body) -> Call:
    refuse_others(body, (*_READ, *_FORM, *_IGNORED, *TRUNCATION, *OWN_FIELDS), _NEUTRAL)
    if not (cap := field(body, "max_tokens", int, lambda cap: cap > 0)):
        raise Refusal("'max_tokens' is required.", param="max_tokens")
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    kinds = ("enabled", "adaptive", "disabled")
    thinking = field(body, "thinking", dict, lambda given: given.get("type") in kinds)
    call = Call(
        messages=conversation([*system, *(field(body, "messages", list) or [])]),
        model=field(body, "model", str) or "",
        max_tokens=cap,
        stop=texts(body, "stop_sequences", MAX_STOPS),
        temperature=field(body, "temperature", float, lambda value: value == 0 or 1e-4 <= value <= 1),
        truncation=truncation_of(body),
        stream=bool(field(body, "stream", bool)),
        with_thought=bool(thinking and thinking["type"] != "disabled"),
    )
    tools = field(body, "tools", list) or []
    if any(not isinstance(tool, dict) or tool.get("type") not in (None, "custom") for tool in tools):
        raise Refusal("'tools' may hold only your own tools, and none that a server runs.", param="tools")
    choice = field(body, "tool_choice", dict, lambda given: str(given.get("type")) in _CHOICES) or {}
    call = replace(call, one_call=bool(choice.get("disable_parallel_tool_use")))
    output = field(body, "output_config", dict) or {}
    refuse_others(output, ["format", "effort"], {})
    form = field(output, "format", dict, lambda given: isinstance(given.get("schema"), dict)) or {}
    offered = [{**tool, "parameters": tool.get("input_schema")} for tool in tools]
    mode = _CHOICES[choice.get("type", "auto")]
    return constrained(call, body, offered, mode, choice.get("name"), form.get("schema"))


def whole(name: str, call: Call, answers: Sequence[Answer]) -> dict[str, Any]:
    (answer,) = answers
    text = [{"type": "text", "text": answer.reply.text}] if answer.reply.text or not answer.ids else []
    content = [*([_thinking(answer.reply.thought)] if answer.reply.thought else []), *text, *_uses(answer)]
    return {**_message(name, call), "content": content, **_ending(answer), **_usage(answers)}


def opening(name: str, call: Call) -> Iterator[str]:
    yield _event("message_start", message=_message(name, call))


def more(name: str, call: Call, index: int, sent: Reply, now: Reply) -> Iterator[str]:
    if thought := now.thought[len(sent.thought) :]:
        if not sent.thought:
            yield _event("content_block_start", index=0, content_block=_thinking(""))
        yield _event("content_block_delta", index=0, delta={"type": "thinking_delta", "thinking": thought})
    if text := now.text[len(sent.text) :]:
        if not sent.text:
            yield from _text_start(now)
        delta = {"type": "text_delta", "text": text}
        yield _event("content_block_delta", index=1 if now.thought else 0, delta=delta)


def closing(name: str, call: Call, answers: Sequence[Answer]) -> Iterator[str]:
    (answer,) = answers
    if not answer.reply.text and not answer.ids:
        yield from _text_start(answer.reply)
    if blocks := bool(answer.reply.thought) + bool(answer.reply.text or not answer.ids):
        yield _event("content_block_stop", index=blocks - 1)
    for index, block in enumerate(_uses(answer), blocks):
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield _event("content_block_start", index=index, content_block={**block, "input": {}})
        yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=_ending(answer), **_usage(answers))
    yield _event("message_stop")


def error(refusal: Refusal) -> dict[str, Any]:
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def error_event(refusal: Refusal) -> str:
    return _event("error", error=error(refusal)["error"])


def model(name: str) -> dict[str, object]:
    return {"type": "model", "id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z"}


def models(name: str) -> dict[str, object]:
    return {"data": [model(name)], "has_more": False, "first_id": name, "last_id": name}


def _message(name: str, call: Call) -> dict[str, Any]:
    unfinished: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, **_usage([])}
    return {"id": name, "type": "message", "role": "assistant", "model": call.model, **unfinished}


def _thinking(thought: str) -> dict[str, str]:
    """Anthropic signs a thought, so that it can be sent back. Any is taken here."""
    return {"type": "thinking", "thinking": thought, "signature": ""}


def _text_start(reply: Reply) -> Iterator[str]:
    if reply.thought:
        yield _event("content_block_stop", index=0)
    block = {"type": "text", "text": ""}
    yield _event("content_block_start", index=1 if reply.thought else 0, content_block=block)


def _uses(answer: Answer) -> list[dict[str, object]]:
    return [
        {"type": "tool_use", "id": name, "name": call.name, "input": call.arguments}
        for name, call in zip(answer.ids, answer.reply.tool_calls, strict=True)
    ]


def _ending(answer: Answer) -> dict[str, object]:
    reason = "tool_use" if answer.ids else _REASONS[answer.reply.stop]
    return {"stop_reason": reason, "stop_sequence": answer.reply.stop_string}


def _usage(answers: Sequence[Answer]) -> dict[str, object]:
    return {"usage": dict(zip(("input_tokens", "output_tokens"), usage(answers), strict=True))}


def _event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
