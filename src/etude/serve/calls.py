"""A request for replies, whichever protocol it came in, and its messages."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from etude.core.constraint import Constraint
from etude.core.images import clean_images, with_images
from etude.core.policy import WHOLE, ContextFull, Message, Reply, Truncation
from etude.data.formats.messages import read_messages, write_messages
from etude.utils.errors import EtudeError, describe


class Refusal(Exception):
    """An HTTP error. Each protocol gives it its own shape."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None):
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def refusal_of(error: Exception) -> Refusal:
    if isinstance(error, EtudeError):
        return Refusal(str(error), code="context_length_exceeded" if isinstance(error, ContextFull) else None)
    return error if isinstance(error, Refusal) else Refusal(describe(error), 500)


@dataclass(frozen=True, kw_only=True)
class Call:
    messages: tuple[Message, ...]
    model: str
    choices: tuple[str, ...] | None = None
    constraint: Constraint | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    temperature: float | None = None
    truncation: Truncation = WHOLE
    seed: int | None = None
    n: int = 1
    stream: bool = False
    with_usage: bool = False
    with_thought: bool = True
    one_call: bool = False


@dataclass(frozen=True)
class Answer:
    """`ids` names the reply's tool calls."""

    reply: Reply
    ids: Sequence[str]


class Dialect(Protocol):
    """How one protocol reads a request and writes its answer. `name` is the reply's id."""

    def read(self, body: Mapping[str, Any]) -> Call: ...

    def whole(self, name: str, call: Call, answers: Sequence[Answer]) -> Mapping[str, object]: ...

    def opening(self, name: str, call: Call) -> Iterator[str]: ...

    def more(self, name: str, call: Call, index: int, sent: Reply, now: Reply) -> Iterator[str]: ...

    def closing(self, name: str, call: Call, answers: Sequence[Answer]) -> Iterator[str]: ...

    def error(self, refusal: Refusal) -> Mapping[str, object]: ...

    def error_event(self, refusal: Refusal) -> str: ...


def as_asked(reply: Reply, call: Call) -> Reply:
    """Less a thought, or further calls, that the client does not want."""
    calls = reply.tool_calls[:1] if call.one_call else reply.tool_calls
    return replace(reply, tool_calls=calls, thought=reply.thought if call.with_thought else "")


def usage(answers: Sequence[Answer]) -> tuple[int, int]:
    """Tokens read and written."""
    tokens = [answer.reply.tokens for answer in answers if answer.reply.tokens]
    return len(tokens[0].prompt_ids) if tokens else 0, sum(len(each.reply_ids) for each in tokens)


def conversation(given: object) -> tuple[Message, ...]:
    unread: list[str] = []
    images: dict[str, str] = {}
    try:
        given = _set_aside(given, images)
        parsed = [replace(each, trained=True) for each in read_messages(given, unread)]
        messages = write_messages((), parsed, for_openai=True)
    except (ValueError, TypeError, KeyError) as error:
        raise Refusal(f"'messages' cannot be read: {error}.", param="messages") from None
    if unread:
        raise Refusal(f"'messages' has {unread[0]}, which are not supported.", param="messages")
    if not parsed or parsed[-1].role == "assistant":
        raise Refusal("'messages' must end with a message that is not the model's.", param="messages")
    return tuple(_put_back(message, images) for message in messages)


def _set_aside(blocks: object, images: dict[str, str]) -> object:
    """A transcript holds no images, so each goes through it as a line of text that nobody could guess."""
    if not isinstance(blocks, list):
        return blocks

    def without(block: object) -> object:
        if not isinstance(block, dict):
            return block
        if block.get("type") not in ("image_url", "image"):
            return {**block, "content": _set_aside(block["content"], images)} if "content" in block else block
        source = block.get("image_url") or block["source"]
        url = source["url"] if "url" in source else "data:{media_type};base64,{data}".format(**source)
        (images[mark := secrets.token_hex(16)],) = clean_images([str(url)])
        return {"type": "text", "text": mark}

    return [without(block) for block in blocks]


def _put_back(message: Message, images: dict[str, str]) -> Message:
    lines = message["content"].split("\n")
    text = "\n".join(line for line in lines if line not in images)
    return with_images({**message, "content": text}, (images[line] for line in lines if line in images))
