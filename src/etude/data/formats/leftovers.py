"""Sorts what a record holds beyond what was read: metadata, other data, and parts of the conversation."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from etude.data.chats.transcript import RecordedMessage
from etude.data.formats.common import Reading
from etude.data.formats.flags import FLAGS

# By the last word of a key.
_METADATA = re.compile(
    r"id|ids|uid|uuid|idx|index|hash|key|time|timestamp|date|at|created|usage|tokens|cost|latency|model"
    r"|provider|source|url|license|lang|language|split|status|type|kind|role|name|object|version|metadata"
    r"|meta|info|logprobs|annotations|citations|signature|control|caller|container|phase|reason|sequence"
    r"|tier|fingerprint|artifact|chunks|choice|effort|format|stream|include|stop|config|settings|extra"
    r"|namespace|category|tags|ability|truncation|user|retention|identifier"
)
_NOT_METADATA = ("name", "reason", "previous_response_id", "image_url", "audio_url", "video_url")
# What clients add of their own accord.
_COPIES = ("stream_options", "extra_content", "parsed", "parsed_arguments", "content_filter_results")
# Any word of a message's key.
_CONTENT_WORDS = re.compile(
    r"think|thought|reasoning|rationale|analysis|scratch|plan|image|audio|video|file|attachment|document"
    r"|context|tool|function|call|argument|args|param|observation|result|output|input|answer|response|content"
    r"|text|value|part|prompt|system|instruction|message|refusal|action"
)
# A record's other columns are mostly about it, so only these count as part of it.
_CONTENT_COLUMNS = re.compile(
    r"image|images|image_url|audio|audios|video|videos|files|attachments|documents|context|input|history"
    r"|system|system_prompt|system_message|instructions|reasoning|reasoning_content|thinking|thought"
    r"|response|output|completion|tools|functions|tool_calls|rejected|rejected_response|rejected_messages"
    r"|rejected_images|rejected_tools|loss_mask|messages|conversations|conversation|previous_response_id"
    r"|outputs"
)
# A prompt that is made of columns may need these too.
_PROMPT_COLUMNS = ("question", "query", "prompt", "options", "choices", "passage")
_READ_BY_THE_MODEL = ("context", "input", "system", "question", "passage")
# What a provider's own tools were asked, and reasoning that only it can read.
_PROVIDERS_BLOCKS = ("server_tool_use", "server_tool_call", "redacted_thinking", "cachePoint")
_PROSE_WORDS = 4


def leftovers(
    columns: Sequence[tuple[str, Any]],
    reading: Reading,
    messages: Sequence[RecordedMessage],
    from_columns: bool,
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A transcript's `unread` and `missing`. A value that only repeats the messages is in neither.

    `from_columns` says that the prompt was no list of messages.
    """
    unread = [f"{kind} blocks" for kind in reading.blocks]
    missing = [kind for kind in reading.blocks if kind not in _PROVIDERS_BLOCKS]
    for is_column, given in ((True, columns), (False, reading.keys)):
        for key, value in given:
            if not value or not isinstance(value, str | bytes | list | dict) or _is_metadata(key):
                continue
            is_read = key in _READ_BY_THE_MODEL and isinstance(value, str)
            among = [message for message in messages if message.role != "assistant"] if is_read else messages
            if key != "name" and _repeats(value, among):
                continue
            unread.append(f"the key {key!r:.60}")
            if _is_content_column(key, from_columns) if is_column else _is_content(key, value):
                missing.append(f"{key:.60}")
    return tuple(dict.fromkeys(unread)), tuple(dict.fromkeys(missing))


@lru_cache(maxsize=1024)
def _is_metadata(key: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())
    return key in _COPIES or (bool(words and _METADATA.fullmatch(words[-1])) and key not in _NOT_METADATA)


def _is_content_column(key: str, from_columns: bool) -> bool:
    return bool(_CONTENT_COLUMNS.fullmatch(key)) or (from_columns and key in _PROMPT_COLUMNS)


def _is_content(key: str, value: object) -> bool:
    if key.startswith("tools."):
        return isinstance(value, dict) and "properties" in value
    is_prose = isinstance(value, str) and len(value.split(maxsplit=_PROSE_WORDS)) >= _PROSE_WORDS
    return is_prose or key in (*FLAGS, "mask") or bool(_CONTENT_WORDS.search(key.lower()))


def _repeats(value: object, messages: Sequence[RecordedMessage]) -> bool:
    if isinstance(value, list):
        return all(_repeats(each, messages) for each in value)
    if isinstance(value, dict):
        texts = [value[key] for key in ("content", "value") if value.get(key)]
        return _repeats(texts, messages) if texts else all(each is None for each in value.values())
    if not isinstance(value, str):
        return False
    text = value.strip()
    return any(text in message.text or text in message.reasoning for message in messages)
