"""What clients and frameworks wrap around messages and records, taken off."""

from typing import Any

from etude.data.chats.transcript import Unreadable, filled, objects_in
from etude.data.formats.common import RawRecord, decoded, key_in

_LANGCHAIN = ("human", "ai", "system", "tool", "function", "chat")
_CALL_ITEMS = ("function_call", "custom_tool_call")
_WRAPPERS = frozenset(
    {"traj", "preferred_output", "lc", "response", "outputs", "choices", "contents", "output"}
)


def plain_message(given: object) -> tuple[RawRecord, bool]:
    """The message under the usual keys, and whether it is only a part of the model's turn."""
    if isinstance(given, str):
        given = decoded(given, "message")
    if isinstance(given, list) and len(given) == 2 and isinstance(given[0], str):
        given = {"role": given[0], "content": given[1]}
    if not isinstance(given, dict):
        raise Unreadable("its messages must be a list of objects")
    message = filled(given)
    if "role" in message or "from" in message:
        return _with_extras(message), False
    kind = message.get("type")
    if "lc" in message and isinstance(message.get("kwargs"), dict) and isinstance(message.get("id"), list):
        return _langchain(filled(message["kwargs"]), "".join(map(str, message["id"][-1:]))), False
    if not isinstance(kind, str):
        return message, False
    if _langchain_role(kind) in _LANGCHAIN:
        data = message.get("data")
        return _langchain(filled(data) if isinstance(data, dict) else message, kind), False
    return _item(message, kind)


def _langchain_role(name: str) -> str:
    return name.lower().removesuffix("chunk").removesuffix("message")


def _langchain(fields: RawRecord, kind: str) -> RawRecord:
    return _with_extras({"role": _langchain_role(kind), "content": "", **fields})


def _with_extras(message: RawRecord) -> RawRecord:
    """LangChain keeps a provider's own fields apart, and some of them a second time."""
    if not isinstance(extras := message.get("additional_kwargs"), dict):
        return message
    own = {key: value for key, value in message.items() if key != "additional_kwargs"}
    repeated = ("tool_calls", "function_call") if own.get("tool_calls") else ()
    return own | {
        key: value for key, value in filled(extras).items() if key not in repeated and not own.get(key)
    }


def _item(item: RawRecord, kind: str) -> tuple[RawRecord, bool]:
    """The Responses API gives a turn's reasoning, text and calls as items of their own."""
    if kind in _CALL_ITEMS:
        return {"role": "assistant", "tool_calls": [item]}, True
    if kind.removesuffix("_output") in _CALL_ITEMS:
        fields = {key: value for key, value in item.items() if key != "output"}
        return {**fields, "role": "tool", "content": item.get("output", "")}, False
    return {"role": "assistant", "content": [item]}, True


def plain_record(record: RawRecord) -> RawRecord:
    """A logged exchange, OpenAI's preference layout and tau-bench's results, under the usual keys."""
    if _WRAPPERS.isdisjoint(record):
        return record
    if "traj" in record:  # Its `info` holds the customer's private instruction and the solution.
        return filled({"messages": record["traj"], "reward": record.get("reward")})
    if "preferred_output" in record and isinstance(record.get("input"), dict):
        sides = {"chosen": record["preferred_output"], "rejected": record.get("non_preferred_output")}
        rest = _without(record, "input", "preferred_output", "non_preferred_output")
        return filled({**rest, **record["input"], **sides})
    if isinstance(record.get("request"), dict) and isinstance(record.get("response"), dict):
        return _logged(record, "request", "response")
    if isinstance(record.get("response"), dict) and _are_choices(record["response"].get("choices")):
        return _exchange(_without(record, "response"), filled(record["response"]), {}) or record
    if _are_choices(record.get("choices")):
        return _exchange(_without(record, "choices"), {"choices": record["choices"]}, {}) or record
    if record.keys() & {"messages", "conversations", "instruction", "completion", "chosen"}:
        return record
    if "lc" in record and isinstance(record.get("kwargs"), dict):
        return filled(record["kwargs"])
    for asked, replied in (("body", "response"), ("inputs", "outputs")):
        if isinstance(record.get(asked), dict) and isinstance(record.get(replied), dict):
            return _logged(record, asked, replied)
    if "contents" in record or isinstance(record.get("output"), list):
        response = {key: record[key] for key in ("output", "candidates") if key in record}
        return _exchange(_without(record, *response), response, {}) or record
    return record


def _logged(record: RawRecord, asked: str, replied: str) -> RawRecord:
    return _exchange(_body(record[asked]), _body(record[replied]), _without(record, asked, replied)) or record


def _without(record: RawRecord, *keys: str) -> dict[str, object]:
    return {key: value for key, value in record.items() if key not in keys}


def _body(given: RawRecord) -> RawRecord:
    """As in the files of OpenAI's Batch API."""
    return filled(given["body"] if isinstance(given.get("body"), dict) else given)


def _are_choices(given: object) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], dict) and "message" in given[0]


def _exchange(request: RawRecord, response: RawRecord, rest: RawRecord) -> RawRecord | None:
    """None if `request` holds no messages."""
    key = key_in(request, ("messages", "contents", "input")) or ""
    given = request.get(key)
    asked = [{"role": "user", "content": given}] if key == "input" and isinstance(given, str) else given
    if not isinstance(asked, list):
        return None
    if len(asked) == 1 and isinstance(asked[0], list) and all(isinstance(m, dict) for m in asked[0]):
        asked = asked[0]  # LangChain's models take a batch.
    extra = rest.get("extra")
    options = extra.get("invocation_params") if isinstance(extra, dict) else None
    echoed = {**(options if isinstance(options, dict) else {}), **response}
    record = {name: echoed.get(name) for name in ("tools", "instructions", "previous_response_id")}
    record |= {**rest, **_without(request, key)}
    replies, others = _replies(response)
    if "messages" in response and len(replies) > len(asked) and _role(replies[0]) == _role(asked[:1]):
        asked = []  # A graph of LangGraph's returns its whole state.
    record |= {"outputs": response} if response and not replies else {}
    return filled({**record, "messages": [*asked, *replies], "further_choices": others or None})


def _role(given: object) -> str:
    first = given[0] if isinstance(given, list) and given and isinstance(given[0], dict | list) else given
    role = str(plain_message(first)[0].get("role")) if first else ""
    return "user" if role == "human" else role


def _replies(response: RawRecord) -> tuple[list[Any], list[Any]]:
    """The messages of the first choice, and the other choices."""
    if choices := response.get("choices") or response.get("candidates") or response.get("generations"):
        batch = choices[0] if isinstance(choices, list) and isinstance(choices[0], list) else choices
        first, *others = objects_in(batch, "choices") or [{}]
        return [first.get("message", first.get("content"))], others
    reply = response.get("messages", response.get("output", response.get("message", response)))
    if isinstance(reply, str):
        reply = {"role": "assistant", "content": reply}
    if isinstance(reply, dict) and "message" in reply:
        reply = reply["message"]
    if reply is response and not response.keys() & {"role", "type", "lc"}:
        return [], []
    return reply if isinstance(reply, list) else [reply], []
