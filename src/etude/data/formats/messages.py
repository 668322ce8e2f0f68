"""Lists of messages: OpenAI's, Anthropic's, ShareGPT's and their relatives, which differ in spelling."""

from collections.abc import Sequence
from typing import Any

from etude.core.calls import dump
from etude.data.chats.transcript import RecordedMessage, Unreadable, answered, text_in
from etude.data.formats.blocks import add_thought, read_content
from etude.data.formats.calls import calls_in
from etude.data.formats.common import RawRecord, Reading, id_in
from etude.data.formats.flags import FLAGS, apply_masks, is_trained
from etude.data.formats.logs import plain_message
from etude.data.formats.schemas import tools_in
from etude.data.formats.text_calls import calls_written, split_thought

_SPELLINGS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "ai", "model", "bot", "chatgpt"),
    "tool": ("function", "observation", "function_response", "tool_response", "ipython", "environment"),
}
ROLES = {name: role for role, names in _SPELLINGS.items() for name in (role, *names)}
# A turn of LLaMA-Factory's that is only calls, and a part of a turn in ms-swift and the Responses API.
_CALLS, _PART = "function_call", "tool_call"
_CONTENT = ("content", "value", "parts")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls", "tool_call", "toolCalls")
THOUGHT_KEYS = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "thought",
    "thoughts",
    "reasoning_details",
    "thinking_blocks",
)
_RESULT_IDS = ("tool_call_id", "call_id", "tool_use_id", "toolCallId")
_READ = frozenset({"role", "from", "name", "is_error", "mask", *_CONTENT, *_RESULT_IDS})
_RESULT = frozenset({"role", "content", "tool_call_id", "name"})
_CALLING = frozenset({"role", "content", "tool_calls"})


def read_messages(given: object, unread: list[str]) -> tuple[RecordedMessage, ...]:
    """Blocks that have no place in a transcript are named in `unread`."""
    messages = read_conversation(given, reading := Reading())
    unread += [f"{kind} blocks" for kind in reading.blocks]
    return messages


def read_conversation(given: object, reading: Reading) -> tuple[RecordedMessage, ...]:
    if not isinstance(given, list):
        raise Unreadable("its messages must be a list of objects")
    messages: list[RecordedMessage] = []
    masks: list[tuple[RecordedMessage, Any]] = []
    goes_on = False
    for entry in given:
        if type(entry) is dict and not goes_on:
            # Quick ways for the forms that most messages have, which decide how soon a large file is read.
            name, text = entry.get("role") or entry.get("from"), entry.get("content") or entry.get("value")
            if len(entry) == 2 and type(text) is str and type(name) is str and name in ROLES:
                messages.append(RecordedMessage(ROLES[name], text))
                continue
            if usual := _usual_with_tools(entry, name, text, reading):
                messages.append(usual)
                continue
        message, is_part = plain_message(entry)
        speaker = str(message.get("role", message.get("from"))).strip().lower()
        is_part = is_part or speaker == _PART
        for recorded in _read(message, speaker, reading):
            if (is_part or goes_on) and messages and messages[-1].role == recorded.role == "assistant":
                _extend(messages[-1], recorded)
            else:
                messages.append(recorded)
        if "mask" in message:
            masks.append((messages[-1], message["mask"]))
        goes_on = is_part
    if masks:
        apply_masks(masks, reading)
    return tuple(messages)


def write_messages(
    before: Sequence[RecordedMessage], messages: Sequence[RecordedMessage], for_openai: bool
) -> list[dict[str, Any]]:
    """`messages` as they go on from `before`. OpenAI has arguments as a string, and a flag for each turn."""
    whole = list(answered([*before, *messages]))
    calls = [(name, call) for recorded, _ in whole for name, call in recorded.calls]
    ids = [name or f"call{n:05d}" for n, (name, _) in enumerate(calls)]
    written, count = [], 0
    for recorded, number in whole:
        message: dict[str, Any] = {"role": recorded.role, "content": recorded.text}
        if number is not None:
            message |= {"tool_call_id": ids[number]} | ({} if for_openai else {"name": calls[number][1].name})
        for _, call in recorded.calls:
            arguments = dump(call.arguments) if for_openai else call.arguments
            entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append({"id": ids[count], **entry})
            count += 1
        message |= {"reasoning_content": recorded.reasoning} if recorded.reasoning else {}
        written.append(message | ({"weight": 0} if for_openai and not recorded.trained else {}))
    return written[len(before) :]


def _usual_with_tools(message: RawRecord, role: Any, text: Any, reading: Reading) -> RecordedMessage | None:
    """OpenAI's own form of a result, or of a turn with calls."""
    if role == "tool" and type(text) is str and message.keys() <= _RESULT:
        answers, tool = message.get("tool_call_id"), id_in(message, "name") if "name" in message else None
        if type(answers) is str and answers.isascii():
            return RecordedMessage(role, text, (), answers, tool=tool)
    calls, is_text = message.get("tool_calls"), not text or type(text) is str
    if role == "assistant" and message.keys() <= _CALLING and type(calls) is list and calls and is_text:
        return RecordedMessage(role, text or "", calls_in(calls, reading))
    return None


def _read(message: RawRecord, speaker: str, reading: Reading) -> list[RecordedMessage]:
    """Results that it holds come before it, as messages of their own."""
    if (role := "assistant" if speaker in (_CALLS, _PART) else ROLES.get(speaker)) is None:
        how = "is from" if "from" in message else "has the role"
        raise Unreadable(f"a message {how} {message.get('role', message.get('from'))!r:.40}")
    recorded = RecordedMessage(role)
    for key, value in message.items():
        if key not in _READ and not _read_key(recorded, key, value, reading):
            reading.keys.append((key, value))
    if role == "tool":
        recorded.answers, recorded.tool = id_in(message, *_RESULT_IDS), id_in(message, "name")
        recorded.is_error = message.get("is_error") is True or message.get("status") == "error"
    elif "name" in message:
        reading.keys.append(("name", message["name"]))
    contents = [key for key in _CONTENT if key in message]
    if not (contents or role == "tool" or recorded.calls or recorded.reasoning or recorded.text):
        lacking = "value" if "from" in message else "content"
        raise Unreadable(f"a message has no {lacking}. It has {', '.join(message):.100}")
    content = message[contents[0]] if contents else ""
    reading.keys += [(key, message[key]) for key in contents[1:]]
    if speaker in (_CALLS, _PART) and contents:
        recorded.text = text_in(message, "text")
        if isinstance(content, str):
            thought, content = split_thought(content)
            recorded.text = thought + recorded.text
        recorded.calls += calls_in(content, reading)
        return [recorded]
    results = read_content(recorded, content, reading)
    if recorded.reasoning:
        # Some files have it in the text as well. SWE-agent's `thought` is a part of it.
        repeats = recorded.text if "thought" in message else split_thought(recorded.text)[0]
        recorded.reasoning = "" if recorded.reasoning.strip() in repeats and repeats else recorded.reasoning
    return [*results, recorded] if recorded.text or recorded.calls or not results else results


def _read_key(message: RecordedMessage, key: str, value: object, reading: Reading) -> bool:
    """False for a key that has no place in `message`."""
    if key in ("tools", "functions"):
        known = reading.tools
        reading.tools += tuple(tool for tool in tools_in(value, reading) if tool not in known)
    elif key in FLAGS:
        message.trained &= message.role != "assistant" or is_trained(key, value, reading)
    elif message.role != "assistant":
        return False
    elif key in _CALL_KEYS:
        written = isinstance(value, str) and calls_written(value)
        message.calls += written or calls_in(value or [], reading)
    elif key in THOUGHT_KEYS:
        add_thought(message, value)
    elif key == "refusal" and isinstance(value, str):
        message.text = value
    elif key == "invalid_tool_calls" and value:
        raise Unreadable("it has invalid_tool_calls, whose arguments could not be parsed")
    else:
        return False
    return True


def _extend(turn: RecordedMessage, part: RecordedMessage) -> None:
    turn.text = "\n".join(filter(None, [turn.text, part.text]))
    turn.reasoning = "\n\n".join(filter(None, [turn.reasoning, part.reasoning]))
    turn.calls += part.calls
    turn.trained &= part.trained
