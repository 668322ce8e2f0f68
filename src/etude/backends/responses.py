"""An endpoint that speaks the Responses API: a chat completion's fields as its own, and its answer back."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from etude.core.policy import Message

if TYPE_CHECKING:
    from openai import OpenAI
    from openai.types.chat import ChatCompletion

# It has no seed and no stop strings. A reply is cut at those when it is read.
_SAME = ("temperature", "top_p", "tool_choice", "extra_body")
_REASONS = {"max_output_tokens": "length", "content_filter": "content_filter"}


def complete(client: "OpenAI", model: str, fields: Mapping[str, Any]) -> "ChatCompletion":
    from openai.types.chat import ChatCompletion

    own = {name: fields[name] for name in _SAME if name in fields}
    if cap := fields.get("max_tokens") or fields.get("max_completion_tokens"):
        own["max_output_tokens"] = cap
    if "tools" in fields:
        own["tools"] = [{"type": "function", "strict": False, **tool["function"]} for tool in fields["tools"]]
    if "response_format" in fields:
        own["text"] = {
            "format": {"type": "json_schema", "strict": False, **fields["response_format"]["json_schema"]}
        }
    items: list[Any] = [item for message in fields["messages"] for item in _items(message)]
    response = client.responses.create(model=model, input=items, store=False, **own).to_dict(warnings=False)
    return ChatCompletion.construct(**_completion(response))


def _items(message: Message) -> Iterator[dict[str, object]]:
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = [
            {"type": "input_text", "text": part["text"]}
            if part["type"] == "text"
            else {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
            for part in content
        ]
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
    elif content or not message.get("tool_calls"):
        yield {"role": message["role"], "content": content}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _completion(response: Mapping[str, Any]) -> dict[str, Any]:
    output = response.get("output") or []
    parts = [part for item in output for part in (item.get("content") or item.get("summary") or [])]

    def joined(*kinds: str, key: str = "text") -> str:
        return "".join(part[key] for part in parts if part["type"] in kinds)

    calls = [item for item in output if item["type"] == "function_call"]
    message = {
        "role": "assistant",
        "content": joined("output_text"),
        "refusal": joined("refusal", key="refusal") or None,
        "reasoning_content": joined("reasoning_text", "summary_text") or None,
        "tool_calls": [{"id": call["call_id"], "type": "function", "function": call} for call in calls],
    }
    reason = _REASONS.get((response.get("incomplete_details") or {}).get("reason", ""), "stop")
    usage = response.get("usage") or {}
    return {
        "choices": [{"message": message, "finish_reason": "error" if response.get("error") else reason}],
        "usage": {"prompt_tokens": usage.get("input_tokens"), "total_tokens": usage.get("total_tokens")},
    }
