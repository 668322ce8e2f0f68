"""A message's content: a text, or blocks of text, reasoning, calls and results."""

from etude.core.calls import dump
from etude.data.chats.transcript import RecordedMessage, Unreadable, filled, objects_in, text_in
from etude.data.formats.calls import calls_in
from etude.data.formats.common import RawRecord, Reading, id_in, key_in
from etude.data.formats.flags import FLAGS, all_trained, is_trained

TEXT_BLOCKS = ("text", "input_text", "output_text", "refusal")
_TEXT_KEYS = ("text", "value", "content", "refusal")
_THOUGHTS = ("thinking", "reasoning", "reasoning_content", "reasoning_text", "thought", "reasoningContent")
_THOUGHT_KEYS = (*_THOUGHTS, "reasoningText", "text", "value", "content", "summary")
_CALLS = ("tool_use", "tool_call", "tool-call", "function_call", "functionCall", "toolUse")
_RESULTS = ("tool_result", "tool-result", "function_response", "functionResponse", "toolResult")
_RESULT_KEYS = ("content", "response", "output", "result")
# Gemini and Bedrock name a block's kind by its key.
_UNTYPED = ("text", "reasoningContent", "json", *_CALLS, *_RESULTS)
_MEDIA = ("image", "audio", "video", "file", "document", "input_", "search_result", "inline", "resource")


def read_content(message: RecordedMessage, content: object, reading: Reading) -> list[RecordedMessage]:
    """Adds it to `message`, but for the tools' results in it, which are returned."""
    if isinstance(content, str):
        _add_text(message, content)
        return []
    if message.role == "tool" and not _are_blocks(content):
        _add_text(message, dump(content))
        return []
    listed = content if isinstance(content, list) else [content]
    blocks = [{"text": each} if isinstance(each, str) else each for each in listed]
    results, flags = [], []
    for block in objects_in(blocks, "content"):
        kind = _kind_of(block)
        if message.role == "assistant":
            flags.append(all(is_trained(key, block[key], reading) for key in block if key in FLAGS))
        inner = block[kind] if isinstance(block.get(kind), dict) else block
        if kind in _THOUGHTS or block.get("thought") is True:
            add_thought(message, block, "")
        elif kind in TEXT_BLOCKS:
            _add_text(message, text_in(block, key := key_in(block, _TEXT_KEYS) or "text"))
            reading.keys += [(k, v) for k, v in block.items() if k != key and k not in FLAGS]
        elif kind == "json" and kind in block:
            _add_text(message, dump(block[kind]))
        elif kind in _CALLS and message.role == "assistant":
            # LangChain lists a call both here and in `tool_calls`.
            calls = calls_in(block.get("value", inner), reading)
            known = [name for name, _ in message.calls if name]
            message.calls += tuple(call for call in calls if call[0] not in known)
        elif kind in _RESULTS:
            results.append(_result(filled(inner), reading))
        else:
            reading.blocks.append(f"{kind:.40}")
    message.trained &= all_trained("train", flags, reading)
    return results


def add_thought(message: RecordedMessage, given: object, between: str = "\n\n") -> None:
    """Some servers give the same reasoning under two keys."""
    if (thought := _thought_in(given)) not in message.reasoning:
        message.reasoning = between.join(filter(None, [message.reasoning, thought]))


def _thought_in(given: object) -> str:
    """Its text, or else its summary. Reasoning that is encrypted has neither."""
    if isinstance(given, dict):
        return next(filter(None, (_thought_in(given.get(key)) for key in _THOUGHT_KEYS)), "")
    if isinstance(given, list):
        return "\n\n".join(filter(None, map(_thought_in, given)))
    return given if isinstance(given, str) else ""


def _add_text(message: RecordedMessage, text: str) -> None:
    message.text = f"{message.text}\n{text}" if message.text and text else message.text or text


def _kind_of(block: RawRecord) -> str:
    return str(block.get("type") or key_in(block, _UNTYPED) or next(iter(block), "text"))


def _are_blocks(content: object) -> bool:
    """A tool may also return any JSON."""
    return isinstance(content, list) and all(
        isinstance(each, dict) and _is_block(filled(each)) for each in content
    )


def _is_block(given: RawRecord) -> bool:
    if "type" not in given:
        return len(given) == 1 and given.keys() <= {*_UNTYPED, "image", "document"}
    kind = str(given["type"])
    return kind in (*TEXT_BLOCKS, *_RESULTS) or kind.startswith(_MEDIA)


def _result(block: RawRecord, reading: Reading) -> RecordedMessage:
    result = RecordedMessage(
        "tool", answers=id_in(block, "tool_use_id", "tool_call_id", "toolCallId", "toolUseId", "id")
    )
    result.tool = id_in(block, "name", "toolName")
    result.is_error = bool(block.get("is_error")) or block.get("status") == "error"
    key = key_in(block, _RESULT_KEYS)
    reading.keys += [(k, v) for k, v in block.items() if k not in (key, "name")]
    if read_content(result, block[key] if key else "", reading):
        raise Unreadable("a tool's result holds other results")
    return result
