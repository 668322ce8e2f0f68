"""Finds the records of `data` that a model cannot be trained on: too long, or refused by its template.

Rendering them all would take minutes for a large file. A token has at least one byte, so a record with fewer
bytes than the context has tokens fits, as does one whose words' tokens add up to well under it. And a
template refuses a record for its shape, so one of each will do.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from etude.core.calls import dump
from etude.core.constraint import Tool
from etude.core.episode import Turn
from etude.data.chats.examples import Conversation, Example, Records
from etude.data.chats.records import Record
from etude.data.chats.transcript import RecordedMessage
from etude.data.formats.text_calls import split_thought
from etude.utils.errors import RunError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

    from etude.engine.engine import Engine

# So much of a source is rendered in any case.
SAMPLE_BYTES = 2**17
# The most tokens that a template is taken to write around a message, a call or a tool.
_MARKUP = 32
_MARGIN, _MOST_WORDS, _LONGEST_WORD = 1.25, 100_000, 40
_UNUSUAL = re.compile("[<\\[\ud800-\udfff]")
_TOOL = {"name": "f", "description": "It", "parameters": {"type": "object", "properties": {}}}


class _WordTokens(dict[str, int]):
    """At most how many tokens a word has. Tokenizers split at spaces, so a text has about the sum."""

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer

    def __missing__(self, word: str) -> int:
        size = len(word.encode("utf-8", "replace")) + 1
        # The backend would take what looks like a control token for one.
        if len(self) < _MOST_WORDS and 1 < size <= _LONGEST_WORD and not _UNUSUAL.search(word):
            self[word] = size = len(
                self._tokenizer.backend_tokenizer.encode(f" {word}", add_special_tokens=False)
            )
        return size

    def of(self, text: str) -> float:
        return _MARGIN * sum(map(self.__getitem__, text.split(" ")))


class Fitter:
    def __init__(self, records: Records, engine: "Engine") -> None:
        self._records, self._engine = records, engine
        self._sample, self._words = SAMPLE_BYTES, _WordTokens(engine.chat.tokenizer)
        self._passed: set[Hashable] = set()
        self._tools: dict[int, tuple[float, frozenset[Hashable]]] = {}
        self._room: dict[bool, int] = {}

    def problem(self, example: Example) -> tuple[str, str] | None:
        """What keeps a record from being trained on, and the setting that skips it."""
        if not isinstance(example, Conversation):
            return _problem(self._records.build(example), self._engine)
        tools = example.transcript.tools
        markup, tool_traits = self._of_tools(tools)
        shape = tuple([_kind(message) for side in example.sides for message in side])
        markup += _MARKUP * (len(shape) + sum([kind[1] for kind in shape]))
        self._sample -= example.size
        known = (shape, tool_traits) in self._passed
        traits = () if known else {*tool_traits, *_runs(shape, bool(tools))}
        is_sure = self._sample <= 0 and self._passed.issuperset(traits) and self._is_short(example, markup)
        if not is_sure and (problem := _problem(self._records.build(example), self._engine)):
            return problem
        if not known:
            self._passed.update(traits, [(shape, tool_traits)])
        return None

    def _is_short(self, example: Conversation, markup: float) -> bool:
        if example.size <= (room := self._room_in(example) - markup):
            return True
        return all(self._words.of(" ".join(_texts(side))) <= room for side in example.sides)

    def _of_tools(self, tools: Sequence[Tool]) -> tuple[float, frozenset[Hashable]]:
        """Their tokens, doubled since some templates indent them, and the kinds of schema in them."""
        if id(tools) not in self._tools:
            size = 2 * self._words.of(dump(tools)) + _MARKUP * len(tools) if tools else 0
            traits = {
                (bool(tool["description"]), each) for tool in tools for each in _keywords(tool["parameters"])
            }
            self._tools[id(tools)] = size, frozenset(traits)
        return self._tools[id(tools)]

    def _room_in(self, example: Conversation) -> int:
        """The context, less what the template and the run add to even the shortest record."""
        if (has_tools := bool(example.transcript.tools)) not in self._room:
            shortest = replace(
                example,
                transcript=replace(example.transcript, tools=(_TOOL,) if has_tools else ()),
                sides=((RecordedMessage("user", "?"), RecordedMessage("assistant", "!")),),
                start=1,
            )
            try:
                self._room[has_tools] = self._engine.context_limit - _length(
                    self._records.build(shortest), self._engine
                )
            except RunError:
                self._room[has_tools] = 0
        return self._room[has_tools]


def _texts(messages: Sequence[RecordedMessage]) -> list[str]:
    calls = [call.action for message in messages for _, call in message.calls]
    return [
        *(text for message in messages for text in (message.text, message.reasoning) if text),
        *calls,
        *calls,
    ]


def _kind(message: RecordedMessage) -> tuple[Any, ...]:
    if not message.calls:
        return message.role, 0, not message.text, not message.reasoning, message.trained
    types = frozenset([type(value) for _, call in message.calls for value in call.arguments.values()])
    return message.role, len(message.calls), not message.text, not message.reasoning, message.trained, types


def _runs(shape: Sequence[tuple[Any, ...]], has_tools: bool) -> Iterator[Hashable]:
    """Each kind of message, and each three roles in a row, with the place of the last as odd or even."""
    roles = ["", "", *((role, min(calls, 2)) for role, calls, *_ in shape)]
    for n, kind in enumerate(shape):
        yield kind
        yield (has_tools, n % 2, *roles[n : n + 3])


def _keywords(schema: object) -> Iterator[Hashable]:
    if isinstance(schema, dict):
        yield str(schema.get("type")), frozenset(schema)
        inner = schema.get("properties")
        for each in (schema.get("items"), *(inner.values() if isinstance(inner, dict) else ())):
            yield from _keywords(each)


def _problem(record: Record, engine: "Engine") -> tuple[str, str] | None:
    try:
        longest = _length(record, engine)
    except RunError as error:
        return str(error), "skip_bad"
    too_long = f"it has {longest:,} tokens, and the model's context holds {engine.context_limit:,}"
    return (too_long, "skip_long") if longest > engine.context_limit else None


def _length(record: Record, engine: "Engine") -> int:
    tokens = [engine.tokens(turn) for turn in _outermost(record.turns)]
    return max(len(each.prompt_ids) + len(each.reply_ids) for each in tokens)


def _outermost(turns: tuple[Turn, ...]) -> list[Turn]:
    """The turns that the next one does not contain, so that a record is tokenised once and not for each.

    A template may leave a thought out of later prompts.
    """
    return [
        turn
        for turn, after in zip(turns, [*turns[1:], None], strict=True)
        if turn.choices
        or turn.reply.thought
        or split_thought(turn.reply.text)[0]
        or not after
        or len(after.messages) <= len(turn.messages)
        or after.messages[: len(turn.messages)] != turn.messages
    ]
