"""How a model writes its tool calls, and the reading of calls in its replies."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from etude.core.calls import ToolCall, read_json_at
from etude.core.constraint import Schema, Tool
from etude.engine.text.notation import JSON, Notation
from etude.engine.text.schemas import alternatives, is_text, type_of

# Each one may be read to the end of the reply before it fails.
MAX_BROKEN_CALLS = 32
# Stands for the tool's name, where a template also addresses the call's message to it.
ADDRESS = "\ufdd2"
_NAME = re.compile(r"[\w.\-/]+")


class _Broken(ValueError):
    """A call breaks off at `pos`, which is also where a `JSONDecodeError` has its place."""

    def __init__(self, pos: int) -> None:
        self.pos = pos


@dataclass(frozen=True)
class Value:
    """The text around an argument's value: `before` it, and after it if `more` follow or it is the `last`."""

    before: str
    more: str
    last: str


@dataclass(frozen=True)
class CallSyntax:
    """A call is `opening`, its name, `middle` and its arguments.

    The arguments are a JSON object and then `closing`, unless there are `values`. Then they are written one
    by one, and `closing` follows a name without any. `values[False]` surrounds a value in the `outer`
    notation, with `inner` for what it contains. `values[True]`, if there is one, surrounds a bare string.

    Before the first call stands `lead`, or else `header`, a text and `joint`. `between` takes the place of
    `opening` in a further call, and `finish` follows the last. None says that the template has no such thing.
    """

    opening: str
    middle: str
    closing: str
    values: Mapping[bool, Value] | None = None
    lead: str = ""
    header: str = ""
    joint: str | None = ""
    between: str | None = None
    finish: str = ""
    outer: Notation = JSON
    inner: Notation = JSON
    sorts: bool = False
    text_follows: bool = False

    @property
    def is_hermes(self) -> bool:
        return "".join((self.opening + self.middle).split()) == '<tool_call>{"name":"","arguments":'

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, tuple[ToolCall, ...]]:
        """The text beside the calls, and the calls. What does not parse stays text."""
        schemas = {tool["name"]: tool["parameters"] for tool in tools}
        calls: list[ToolCall] = []
        first, at, broken = len(text), 0, 0
        opens, follows = (
            re.compile(f"{_loosely(mark).pattern}({_names(schemas).pattern})")
            for mark in (self.opening, self.between or self.opening)
        )
        while opening := (calls and follows.match(text, at)) or opens.search(text, at):
            name, at = opening[1], opening.end()
            try:
                arguments, at = self._arguments(text, at, schemas.get(name, {}))
            except ValueError as error:
                # What looks like a call among the arguments of a broken one was not meant to be run.
                at = max(getattr(error, "pos", at), at)
                if (broken := broken + 1) > MAX_BROKEN_CALLS:
                    break
                continue
            first = min(first, opening.start())
            calls.append(ToolCall(name, arguments))
        if not calls:
            return text, ()
        after = text[at:].removeprefix(self.finish) if self.text_follows and not broken else ""
        return self._words(text[:first], calls[0].name) + after, tuple(calls)

    def _words(self, before: str, name: str) -> str:
        if before.strip() in (self.lead.replace(ADDRESS, name).strip(), name if ADDRESS in self.lead else ""):
            return ""
        return before.removesuffix((self.joint or "").replace(ADDRESS, name)).removeprefix(self.header)

    def _arguments(self, text: str, at: int, schema: Schema) -> tuple[dict[str, object], int]:
        if self.values is None:
            arguments, at = read_json_at(text, _past(_loosely(self.middle), text, at))
            if not isinstance(arguments, dict):
                raise _Broken(at)
            return arguments, _past(_loosely(self.closing), text, at)
        if text.startswith(self.closing, at):
            return {}, at + len(self.closing)
        arguments, at = {}, _past(re.compile(re.escape(self.middle)), text, at)
        properties = schema.get("properties", {})
        keys = _names(properties)
        while key := keys.match(text, at):
            kind = properties.get(key[0], {"type": "string"})
            arguments[key[0]], end = self._value(text, key.end(), kind, schema, keys)
            at = end.end()
            if end["last"] is not None:
                return arguments, at
        raise _Broken(at)

    def _value(
        self, text: str, at: int, kind: object, schema: Schema, keys: re.Pattern[str]
    ) -> tuple[Any, re.Match[str]]:
        """The value after a key, and what ends it. Where strings look like other values, `kind` decides."""
        assert self.values
        bare, other = self.values.get(True), self.values[False]
        is_bare = bare is not None and text.startswith(bare.before, at)
        if text.startswith(other.before, at) and not (bare and is_bare and bare.before != other.before):
            with suppress(ValueError):
                value, stop = self.inner.read_at(text, at + len(other.before))
                types = {type_of(each) for each in alternatives(kind, schema)}
                as_text = isinstance(value, str) or (
                    is_text(kind, schema) and not (value is None and "null" in types)
                )
                if not (is_bare and as_text) and (end := self._ending(other, keys).match(text, stop)):
                    return value, end
        if not (bare and is_bare):
            raise _Broken(at)
        if end := self._ending(bare, keys).search(text, at + len(bare.before)):
            return text[at + len(bare.before) : end.start()], end
        raise _Broken(len(text))

    def _ending(self, value: Value, keys: re.Pattern[str]) -> re.Pattern[str]:
        befores = "|".join(re.escape(each.before) for each in (self.values or {}).values())
        more = f"{re.escape(value.more)}(?=(?:{keys.pattern})(?:{befores}))"
        return re.compile(f"(?P<last>{re.escape(value.last)})|{more}")


PLAIN = CallSyntax('{"name": "', '", "arguments": ', "}")


def _names(known: Iterable[str]) -> re.Pattern[str]:
    """Any plain name, or a known one that has other characters, as `$filter` or `files:read` do."""
    odd = sorted((name for name in known if name and not _NAME.fullmatch(name)), key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, odd), _NAME.pattern]))


def _loosely(literal: str) -> re.Pattern[str]:
    """Matches `literal` with any white space where it has some, or beside a brace."""
    pieces = re.split(r"\s+|(?<=\{)(?!\s)|(?<!\s)(?=\})|(?<=>)(?=\{)|(?<=\})(?=<)", literal)
    return re.compile(r"\s*".join(map(re.escape, pieces)))


def _past(pattern: re.Pattern[str], text: str, at: int) -> int:
    if match := pattern.match(text, at):
        return match.end()
    raise _Broken(at)
