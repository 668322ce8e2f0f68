"""OpenAI's Responses API: a request's fields, and the response to it, whole or as events."""

import json
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from etude.core.calls import dump
from etude.core.constraint import Schema
from etude.core.policy import Reply
from etude.serve import openai
from etude.serve.calls import Answer, Call, Refusal, conversation, usage
from etude.serve.fields import OWN_FIELDS, TRUNCATION, Body, constrained, field, refuse_others, truncation_of
from etude.serve.response_items import ResponseStore, messages_of

_READ = ("input", "instructions", "previous_response_id", "store", "model", "stream", "stream_options")
_FORM = ("tools", "tool_choice", "parallel_tool_calls", "text")
_SAMPLING = ("max_output_tokens", "temperature", *TRUNCATION)
_IGNORED = ("include", "reasoning", "max_tool_calls", *openai.IGNORED)
_NEUTRAL: dict[str, list[object]] = {"truncation": ["disabled"], "background": [False], "top_logprobs": [0]}
# For each kind of item: the name of its text's events, and the type of the part that holds that text.
_TEXTS = {"reasoning": "reasoning_text", "message": "output_text"}
Item = dict[str, Any]


class Responses:
    """One exchange. Unless the request says otherwise, it is added to `store` for later ones to continue."""

    error = staticmethod(openai.error)

    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._numbers = count()
        self._opened: list[str] = []

    def read(self, body: Body) -> Call:
        refuse_others(body, (*_READ, *_FORM, *_SAMPLING, *_IGNORED, *OWN_FIELDS), _NEUTRAL)
        self._body, previous = body, field(body, "previous_response_id", str)
        self._earlier = self._store.messages(previous) if previous else ()
        self._added = messages_of(body.get("input"))
        instructions = field(body, "instructions", str)
        system = [{"role": "system", "content": instructions}] if instructions else []
        call = Call(
            messages=conversation([*system, *self._earlier, *self._added]),
            model=field(body, "model", str) or "",
            max_tokens=field(body, "max_output_tokens", int, lambda cap: cap > 0),
            temperature=openai.temperature_of(body),
            truncation=truncation_of(body),
            stream=bool(field(body, "stream", bool)),
            one_call=field(body, "parallel_tool_calls", bool) is False,
        )
        given = body.get("tool_choice")
        choice, only = openai.choice_of({"function": given} if isinstance(given, dict) else given)
        return constrained(call, body, openai.functions_of(body), choice, only, _schema(body))

    def whole(self, name: str, call: Call, answers: Sequence[Answer]) -> dict[str, object]:
        (answer,) = answers
        output, (read, written) = _items(name, answer), usage(answers)
        if self._body.get("store") is not False:
            self._store.add(name, self._earlier, [*self._added, *messages_of(output)])
        cut = answer.reply.stop in ("length", "context") and not answer.ids
        tokens = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        }
        return self._response(name, call) | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": tokens,
        }

    def opening(self, name: str, call: Call) -> Iterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response(name, call))

    def more(self, name: str, call: Call, index: int, sent: Reply, now: Reply) -> Iterator[str]:
        if thought := now.thought[len(sent.thought) :]:
            yield from self._text(name, "reasoning", thought)
        if text := now.text[len(sent.text) :]:
            if self._opened == ["reasoning"]:
                yield from self._end_text(_text_item(name, "reasoning", now.thought))
            yield from self._text(name, "message", text)

    def closing(self, name: str, call: Call, answers: Sequence[Answer]) -> Iterator[str]:
        response: dict[str, Any] = self.whole(name, call, answers)
        for number, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                yield from self._call(number, item)
            elif number >= len(self._opened) - 1:
                yield from self._text(name, item["type"], "")
                yield from self._end_text(item)
        yield self._event(response["status"], response=response)

    def error_event(self, refusal: Refusal) -> str:
        error = openai.error(refusal)
        data = {**error["error"], **error, "type": "error", "sequence_number": next(self._numbers)}
        return f"event: error\ndata: {json.dumps(data)}\n\n"

    def _response(self, name: str, call: Call) -> dict[str, object]:
        echoed = (
            "instructions",
            "max_output_tokens",
            "previous_response_id",
            "temperature",
            "top_p",
            "metadata",
        )
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": call.model,
            "status": "in_progress",
            "error": None,
            "output": [],
            "parallel_tool_calls": not call.one_call,
            "tool_choice": self._body.get("tool_choice") or "auto",
            "tools": self._body.get("tools") or [],
            **{key: self._body.get(key) for key in echoed},
        }

    def _text(self, name: str, kind: str, text: str) -> Iterator[str]:
        item = _text_item(name, kind, "")
        if kind not in self._opened:
            self._opened.append(kind)
            begun = item | {"status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=len(self._opened) - 1, item=begun)
            yield self._event("content_part.added", **self._place(item), part=item["content"][0])
        if text:
            yield self._event(f"{_TEXTS[kind]}.delta", **self._place(item), delta=text, logprobs=[])

    def _end_text(self, item: Item) -> Iterator[str]:
        place, (part,) = self._place(item), item["content"]
        yield self._event(f"{part['type']}.done", **place, text=part["text"], logprobs=[])
        yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=place["output_index"], item=item)

    def _call(self, number: int, item: Item) -> Iterator[str]:
        place, arguments = {"item_id": item["id"], "output_index": number}, item["arguments"]
        begun = item | {"status": "in_progress", "arguments": ""}
        yield self._event("output_item.added", output_index=number, item=begun)
        yield self._event("function_call_arguments.delta", **place, delta=arguments)
        yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=arguments)
        yield self._event("output_item.done", output_index=number, item=item)

    def _place(self, item: Item) -> dict[str, object]:
        return {"item_id": item["id"], "output_index": self._opened.index(item["type"]), "content_index": 0}

    def _event(self, kind: str, **fields: object) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: {json.dumps(data)}\n\n"


def _schema(body: Body) -> Schema | None:
    form = field(field(body, "text", dict) or {}, "format", dict) or {"type": "text"}
    return openai.schema_of({**form, "json_schema": form}, "text")


def _text_item(name: str, kind: str, text: str) -> Item:
    part = {"type": _TEXTS[kind], "text": text}
    if kind == "reasoning":
        return {"type": kind, "id": f"rs_{name}", "status": "completed", "summary": [], "content": [part]}
    content = [{**part, "annotations": []}]
    return {"type": kind, "id": f"msg_{name}", "status": "completed", "role": "assistant", "content": content}


def _items(name: str, answer: Answer) -> list[Item]:
    reply = answer.reply
    items = [_text_item(name, "reasoning", reply.thought)] if reply.thought else []
    if reply.text or not answer.ids:
        items.append(_text_item(name, "message", reply.text))
    for call_id, call in zip(answer.ids, reply.tool_calls, strict=True):
        named = {"id": f"fc_{call_id}", "call_id": call_id, "name": call.name}
        items.append(
            {"type": "function_call", "status": "completed", **named, "arguments": dump(call.arguments)}
        )
    return items
