"""The Responses API's items as chat messages, and the conversations that a later request may continue."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from etude.core.policy import Message
from etude.serve.calls import Refusal

MAX_RESPONSES, MAX_CHARACTERS = 4096, 2**26


class ResponseStore:
    """In memory, and only the latest. Each response is charged for its whole conversation."""

    def __init__(self) -> None:
        self._held: OrderedDict[str, tuple[tuple[Message, ...], int]] = OrderedDict()
        self._characters = 0

    def messages(self, name: str) -> tuple[Message, ...]:
        if name not in self._held:
            raise Refusal(
                f"The response {name!r:.80} was not stored, or is no longer. Send the whole conversation.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        return self._held[name][0]

    def add(self, name: str, earlier: Sequence[Message], added: Sequence[Message]) -> None:
        messages = (*earlier, *added)
        self._held[name] = messages, len(repr(messages))
        self._characters += self._held[name][1]
        while len(self._held) > MAX_RESPONSES or self._characters > MAX_CHARACTERS:
            self._characters -= self._held.popitem(last=False)[1][1]


def messages_of(given: object) -> list[Message]:
    """A turn's reasoning, text and calls are items of their own, and become one message."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise Refusal("'input' must be a text or a list of items.", param="input")
    messages: list[dict[str, Any]] = []
    for number, item in enumerate(given):
        try:
            message = _message(item)
        except (KeyError, TypeError, AttributeError) as error:
            raise Refusal(f"Item {number} of 'input' cannot be read: {error!r:.80}.", param="input") from None
        if messages and message["role"] == messages[-1]["role"] == "assistant":
            for key in message.keys() - {"role"}:
                messages[-1][key] = messages[-1][key] + message[key] if key in messages[-1] else message[key]
        else:
            messages.append(message)
    return list(messages)


def _message(item: Mapping[str, Any]) -> dict[str, Any]:
    kind = item.get("type") or "message"
    if kind == "message" and item["role"] == "assistant":
        return {"role": "assistant", "content": _text(item["content"])}
    if kind == "message":
        return {"role": item["role"], "content": _parts(item["content"])}
    if kind == "reasoning":
        thought = _text(item.get("content") or item.get("summary") or "")
        return {"role": "assistant", "content": "", **({"reasoning_content": thought} if thought else {})}
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": item["call_id"], "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": _parts(item["output"])}
    raise Refusal(f"'input' has an item of the type {kind!r:.80}, which is not supported.", param="input")


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(p.get("refusal") or p["text"] for p in content)


def _parts(content: Any) -> object:
    if isinstance(content, str):
        return content
    return [
        {"type": "image_url", "image_url": {"url": part["image_url"]}}
        if part["type"] == "input_image"
        else {"type": "text", "text": part["text"]}
        for part in content
    ]
