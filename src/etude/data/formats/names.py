"""The name of a record's format, for `etude data inspect`."""

from typing import Any

from etude.data.chats.transcript import filled

_PAIR_KEYS = {"chosen", "chosen_messages", "preferred_output", "rejected_response", "rejected_messages"}


def format_of(given: object) -> str:
    record = filled(given) if isinstance(given, dict) else {"messages": given}
    if "turns" in record and "task_id" in record:
        return "episodes"
    paired = record.keys() & _PAIR_KEYS
    if "conversations" in record and paired:
        return "sharegpt_pairs"
    if paired or "label" in record or "kto_tag" in record:
        return "pairs" if paired else "kto"
    if "conversations" in record:
        return "agentgym" if "item_id" in record else "sharegpt"
    for key, name in (("traj", "taubench"), ("instruction", "alpaca")):
        if key in record:
            return name
    if "messages" not in record and record.keys() & {"chat", "answers"}:
        return "glaive" if "chat" in record else "xlam"
    request, response = (
        part if isinstance(part := record.get(key), dict) else {} for key in ("request", "response")
    )
    messages = [each for each in _listed(record.get("messages")) if isinstance(each, dict)]
    items = {str(each.get("type")) for each in messages}
    kinds = {
        str(b.get("type")) for each in messages for b in _listed(each.get("content")) if isinstance(b, dict)
    }
    if "inputs" in record or "lc" in record or items & {"human", "ai", "constructor"}:
        return "langchain"
    if "contents" in record or "contents" in request:
        return "gemini"
    if "input" in request or isinstance(record.get("output"), list) or items & {"function_call", "reasoning"}:
        return "openai_responses"
    is_anthropic = "content" in response or kinds & {"tool_use", "tool_result", "thinking"}
    return "anthropic" if is_anthropic else "openai_messages"


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
