"""A chat template, and the form in which it wants its messages and tools."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etude.core.calls import dump, parse_json
from etude.core.constraint import Tool
from etude.core.policy import Message
from etude.engine.text.locality import Locality, locality_of
from etude.engine.text.schemas import inlined

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

QUESTION: Message = {"role": "user", "content": "SAMPLE-QUESTION"}
_KINDS = {"key_a": "string", "key_b": "integer", "key_c": "string"}
SAMPLE_TOOLS = [
    {
        "name": "sample_tool",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {key: {"type": kind, "description": "A key."} for key, kind in _KINDS.items()},
            "required": [],
        },
    }
]
# Mistral's templates insist on nine letters and digits.
SHORT_ID = "call00000"
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")


def said(text: str = "", calls: Sequence[tuple[str, Mapping[str, Any]]] = (), thought: str = "") -> Message:
    """A message of the model's."""
    entries = [{"id": SHORT_ID, "function": {"name": name, "arguments": given}} for name, given in calls]
    message = {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": entries}
    return {key: value for key, value in message.items() if value or key == "content"}


def result(call_id: str = SHORT_ID) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "name": "sample_tool", "content": "SAMPLE-RESULT"}


class Template:
    """It renders messages in OpenAI's form, with a thought under `reasoning_content`.

    What the template wants otherwise is found by trying it. With `inlines`, that includes plainer schemas.
    Where it insists on short ids for calls, this `numbers_calls`.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", source: Any, arguments: Mapping[str, Any], inlines: bool
    ) -> None:
        self._tokenizer, self._arguments = tokenizer, dict(arguments)
        # A model may have a second template, for prompts with tools.
        self._sources = source if isinstance(source, Mapping) else {"default": source}
        self.source: str = self._sources["default"]
        self.takes_parts = self._takes_json = self.numbers_calls = self._inlines = False
        self.thought_key: str | None = _THOUGHT_KEYS[0]
        call = said(calls=[("sample_tool", {"key_a": "SAMPLE-VALUE"})])
        self._choose("takes_parts", (False, True), lambda: self.shows("SAMPLE-QUESTION", []))
        self._choose("_takes_json", (False, True), lambda: self.shows("SAMPLE-VALUE", [call], SAMPLE_TOOLS))
        thinking = [said("Yes.", thought="SAMPLE-THOUGHT")]
        if not self._choose("thought_key", _THOUGHT_KEYS, lambda: self.shows("SAMPLE-THOUGHT", thinking)):
            self.thought_key = None
        long = [{**call, "tool_calls": [{**call["tool_calls"][0], "id": "call_1"}]}, result("call_1")]
        self._choose("numbers_calls", (False, True), lambda: self.shows("SAMPLE-RESULT", long, SAMPLE_TOOLS))
        self._inlines = inlines and self._hides_types

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = False) -> str:
        """With `prompt`, it ends where the model is to speak."""
        return self.render_prepared([self.prepared(message) for message in messages], tools, prompt)

    def render_prepared(self, messages: Sequence[Message], tools: Sequence[Tool], prompt: bool) -> str:
        tools = self.as_given(tools)
        wrapped = {"tools": [{"type": "function", "function": tool} for tool in tools]} if tools else {}
        return self._tokenizer.apply_chat_template(
            _with_short_ids(messages) if self.numbers_calls else list(messages),
            chat_template=self._source_with(tools),
            tokenize=False,
            add_generation_prompt=prompt,
            **{**self._arguments, **wrapped},
        )

    def locality(self, tools: Sequence[Tool]) -> Locality | None:
        return locality_of(self._source_with(tools))

    def as_given(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """With the schemas that the template gets."""
        return [{**t, "parameters": inlined(t["parameters"])} for t in tools] if self._inlines else tools

    def answer(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = False) -> str:
        """What is written after `QUESTION`, when `messages` follow it."""
        return self.render([QUESTION, *messages], tools, prompt).partition(QUESTION["content"])[2]

    def shows(self, word: str, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        try:
            return word in self.render([QUESTION, *messages], tools)
        except Exception:  # Templates refuse what they do not support by raising whatever they like.
            return False

    def _choose(self, name: str, values: Sequence[object], works: Callable[[], bool]) -> bool:
        """Keep the first of `values` that works, or else the first."""
        for value in values:
            setattr(self, name, value)
            if works():
                return True
        setattr(self, name, values[0])
        return False

    @property
    def _hides_types(self) -> bool:
        """False where it writes a schema out whole, or follows references by itself."""
        optional = {"anyOf": [{"$ref": "#/$defs/Word"}, {"type": "null"}], "description": "A key."}
        schema = {"type": "object", "properties": {"key_a": optional}, "required": []}
        schema["$defs"] = {"Word": {"type": "string", "enum": ["one", "two"]}}
        try:
            given, plain = (
                self.render([QUESTION], [{**SAMPLE_TOOLS[0], "parameters": each}])
                for each in (schema, inlined(schema))
            )
        except Exception:
            return True
        return given != plain and '"anyOf"' not in given

    def _source_with(self, tools: Sequence[Tool]) -> str:
        return self._sources.get("tool_use" if tools else "default", self.source)

    def prepared(self, given: Message) -> Message:
        """In the form that the template wants."""
        message = {**given, "content": given.get("content") or ""}
        if self.takes_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if thought := message.pop("reasoning_content", None):
            message[self.thought_key or "reasoning_content"] = thought
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [self._call(entry) for entry in calls]
        return message

    def _call(self, entry: Message) -> Message:
        function = entry.get("function", entry)
        given = function.get("arguments")
        arguments = (parse_json(given) if isinstance(given, str) else given) or {}
        function = {"name": function["name"], "arguments": dump(arguments) if self._takes_json else arguments}
        name = entry.get("id") if self.numbers_calls else entry.get("id") or SHORT_ID
        return {"id": name, "type": "function", "function": function}


def _with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Ids that are short already stay as they are."""
    new: dict[str, str] = {}

    def short(given: object) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", str(given))
        return str(given) if fits else new.setdefault(str(given), f"c{len(new):08d}")

    def renamed(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return {**message, "tool_calls": [{**entry, "id": short(entry.get("id"))} for entry in calls]}
        if message["role"] == "tool":
            return {**message, "tool_call_id": short(message.get("tool_call_id"))}
        return message

    return [renamed(message) for message in messages]
