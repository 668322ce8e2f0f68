"""Calls that a file writes in a reply's text, as Hermes, Glaive, ToolACE and xLAM do.

They become calls like any others, so that each model learns them in its own syntax.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from etude.core.calls import dump, parse_json
from etude.core.thoughts import MARKS
from etude.data.chats.transcript import RecordedMessage, Unreadable
from etude.data.formats.calls import ARGUMENT_KEYS, NAME_KEYS, Calls, calls_in
from etude.data.formats.common import Reading, key_in, literal

_CALL_TAG = re.compile(r"<(tool_call|functioncall|function_call|TOOLCALL)>")
_RESULT_TAGS = ("<tool_response>", "</tool_response>")
# Glaive quotes the arguments without escaping the quotes in them.
_QUOTED = re.compile(r"""(\{[^{}']*"arguments": ?)'(.*)'(\s*\})""", re.DOTALL)
_PIECE = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][(){},\n]|["']""", re.DOTALL)
_DEPTHS = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_NAME = re.compile(r"[^()\[\]{}\n=]+")
_OPENINGS = tuple(opening for opening, _ in MARKS)


def split_thought(text: str) -> tuple[str, str]:
    """The thought that a text opens with, with its marks and spacing, and the rest."""
    if (start := text.lstrip()).startswith(_OPENINGS):
        closing = next(closing for opening, closing in MARKS if start.startswith(opening))
        if closing in text:
            rest = text.partition(closing)[2].lstrip()
            return text[: len(text) - len(rest)], rest
    return "", text


def answer_in(text: str) -> str:
    """Without its thought, whose opening mark a template may have written."""
    if "</think>" in text and "<think>" not in text:
        text = f"<think>{text}"
    return split_thought(text)[1]


def with_text_calls(messages: Sequence[RecordedMessage], reading: Reading) -> tuple[RecordedMessage, ...]:
    """A reply that could be mere text counts as calls if a result follows it, or it names declared tools."""
    read: list[RecordedMessage] = []
    reading = replace(reading, padded=False)  # Parquet pads no text.
    names, waiting = {tool["name"] for tool in reading.tools}, 0
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if message.role == "assistant":
            answered = following is not None and following.role == "tool"
            if not message.calls:
                message = _with_calls(message, None if answered else names, reading)
            read.append(message)
            waiting = len(message.calls)
        elif waiting and message.role != "system":
            read += _results(message, waiting, following is None or following.role != "tool")
            waiting = waiting if message.role == "tool" else 0
        else:
            read.append(message)
    return tuple(read)


def calls_written(text: str) -> Calls:
    """Calls as Python writes them, in a list or one to a line. Empty if `text` is anything else."""
    inner = text[1:-1] if (text := text.strip()).startswith("[") and text.endswith("]") else text
    if inner.rstrip().endswith(")"):
        with suppress(Unreadable):
            return calls_in([_python_call(each) for each in _split(inner, ",\n")], Reading())
    return ()


def _with_calls(message: RecordedMessage, names: set[str] | None, reading: Reading) -> RecordedMessage:
    thought, text = split_thought(message.text)
    if _CALL_TAG.search(text):
        text, calls = _tagged(text, reading)
        return replace(message, text=thought + text, calls=calls)
    if not text.lstrip().startswith(("[", "{")):
        return message
    calls = _json_calls(parse_json(text), reading) or calls_written(text)
    if calls and (names is None or all(call.name in names for _, call in calls)):
        return replace(message, text=thought, calls=calls)
    return message


def _tagged(text: str, reading: Reading) -> tuple[str, Calls]:
    """The text around the calls, and the calls. A closing tag may be missing."""
    before, *pieces = _CALL_TAG.split(text)
    texts, calls = [before], list[Any]()
    for tag, piece in zip(pieces[::2], pieces[1::2], strict=True):
        body, closed, after = piece.rpartition(f"</{tag}>")
        # Hermes's files have line breaks that were escaped twice.
        body = (body if closed else after).strip().removeprefix("\\n").removesuffix("\\n")
        texts += [after.removeprefix("\\n")] if closed else []
        if (quoted := _QUOTED.fullmatch(body)) and parse_json(quoted[2]) is not None:
            body = "".join(quoted.groups())
        calls += calls_written(body) or calls_in(literal(body), reading)
    return "\n".join(filter(None, map(str.strip, texts))), tuple(calls)


def _json_calls(value: object, reading: Reading) -> Calls:
    if isinstance(value, dict) and value.keys() == {"tool_calls"}:
        value = value["tool_calls"]
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, dict) or not (key_in(each, NAME_KEYS) and key_in(each, ARGUMENT_KEYS)):
            return ()
    return calls_in(value, reading)


def _python_call(text: str) -> dict[str, object]:
    """Python's own parser would not do: ToolACE's names have spaces, and its arguments hyphens."""
    name, _, inner = text.strip().partition("(")
    if not _NAME.fullmatch(name) or not inner.endswith(")"):
        raise Unreadable("it is no call")
    pairs = [each.partition("=") for each in _split(inner[:-1], ",")]
    return {"name": name.strip(), "arguments": {key.strip(): literal(value) for key, _, value in pairs}}


def _split(text: str, separators: str) -> Iterator[str]:
    """At the separators that lie outside all quotes and brackets."""
    depth = start = 0
    for piece in _PIECE.finditer(text):
        if piece[0] in ('"', "'"):
            raise Unreadable("a quote is not closed")
        depth += _DEPTHS.get(piece[0], 0)
        if not depth and piece[0] in separators:
            yield from filter(str.strip, [text[start : piece.start()]])
            start = piece.end()
    yield from filter(str.strip, [text[start:]])


def _results(message: RecordedMessage, calls: int, is_last: bool) -> list[RecordedMessage]:
    """One message may hold the results of several calls, and Qwen's form gives them to the user."""
    opening, closing = _RESULT_TAGS
    if (text := message.text.strip()).startswith(opening) and text.endswith(closing):
        inner = text.removeprefix(opening).removesuffix(closing)
        return [_result(message, each.strip()) for each in re.split(rf"{closing}(?:\s|\\n)*{opening}", inner)]
    listed = parse_json(text) if message.role == "tool" and calls > 1 and is_last else None
    if not isinstance(listed, list) or len(listed) != calls:
        return [message]
    is_toolace = all(isinstance(each, dict) and each.keys() == {"name", "results"} for each in listed)
    return [_result(message, dump(each)) for each in listed] if is_toolace else [message]


def _result(message: RecordedMessage, text: str) -> RecordedMessage:
    name = value.get("name") if isinstance(value := parse_json(text), dict) else None
    return replace(message, role="tool", text=text, tool=name if isinstance(name, str) else message.tool)
