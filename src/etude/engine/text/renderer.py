"""Messages to text and a turn's text to its parts, in the form that the model's chat template gives them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from etude.core.constraint import Constraint, Tool
from etude.core.policy import Message, Reply
from etude.core.thoughts import has_mark
from etude.engine.constraints.lark import Frame
from etude.engine.text import supplied
from etude.engine.text.template import SAMPLE_TOOLS, Template, said
from etude.engine.text.tool_format import learn_calls
from etude.engine.text.tool_parser import ADDRESS, PLAIN, CallSyntax
from etude.engine.text.turn_format import end_of_call, end_of_turn, learn_turn
from etude.engine.text.turn_parser import Split, TurnSyntax
from etude.utils.errors import UsageError, describe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Renderer:
    """It gives `tokenizer` the template that it renders with. The tokens `end` and `call_end` end a turn.

    `control` finds control tokens, of which the model has `declared` some as ends. With `plain`, supplied
    calls are bare JSON, schemas are left as they are, and no markup stands before a constrained answer.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        arguments: Mapping[str, object],
        control: re.Pattern[str],
        declared: Collection[str],
        plain: bool,
    ) -> None:
        self.plain, self._control = plain, control
        if not (ids := tokenizer.encode("a")):
            raise UsageError("The model's tokenizer is empty. Its folder may lack the tokenizer's files.")
        if not tokenizer.chat_template:
            adds_bos = not plain and ids[0] == tokenizer.bos_token_id
            tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + supplied.BASE_MODEL
        self.template = self._own = own = Template(tokenizer, tokenizer.chat_template, arguments, not plain)
        try:
            self.end: str = end_of_turn(own, control, declared) or tokenizer.eos_token
            self.turn = learn_turn(own, self.end or "\0")
        except Exception as error:
            raise UsageError(f"The model's chat template does not render: {describe(error)}") from error
        if not self.end:
            raise UsageError("The model has no token that ends a turn, in its template or its tokenizer.")
        calls, lists_tools = self._learn_calls(), own.shows("sample_tool", [], SAMPLE_TOOLS)
        if plain and not (lists_tools and calls and ADDRESS not in calls.lead):
            calls = None
        self.supplies_calls = not calls
        if not (calls and lists_tools):
            form, key = "plain" if plain else "hermes", own.thought_key or "reasoning_content"
            tokenizer.chat_template = supplied.with_tools(own.source, form, not calls, own.takes_parts, key)
            self.template = Template(tokenizer, tokenizer.chat_template, arguments, inlines=False)
            calls = self._learn_calls()
        # A template that alters a reply's text may spoil the supplied calls, and still serve without tools.
        self.calls = calls or PLAIN

    def template_for(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Template:
        """Without tools a supplied template writes the same as the model's own, and takes longer."""
        if tools or self.template is self._own:
            return self.template
        return (
            self.template if any(m["role"] == "tool" or m.get("tool_calls") for m in messages) else self._own
        )

    def prepared(self, message: Message, template: Template) -> Message:
        self._check(len(message.get("tool_calls") or ()))
        return template.prepared(self._earlier(message))

    def middle(self, template: Template, prepared: Sequence[Message], tools: Sequence[Tool]) -> range:
        """Messages that bear on no later text, and whose own stays the same whatever follows `prepared`."""
        supplies = template is not self._own
        locality = template.locality(tools) if not supplies else self._own.locality(()) if tools else None
        if not locality or template.numbers_calls:
            return range(0)
        starts: Sequence[int] = range(len(prepared))
        if joins := supplies and self.supplies_calls:
            # To the model's own template, results and the user's words in a row are one message.
            heard = [message["role"] in ("user", "tool") for message in prepared]
            starts = [n for n in starts if not (n and heard[n] and heard[n - 1])][:-1]
        pairs = (len(starts) - 2 * locality.reach - locality.head) // 2
        if pairs < 1:
            return range(0)
        first, end = starts[locality.head], starts[locality.head + 2 * pairs]
        return range(0) if joins and heard[first] != heard[end] else range(first, end)

    def prompt(
        self, template: Template, prepared: Sequence[Message], tools: Sequence[Tool], thinking: bool
    ) -> str:
        """With `thinking`, a thought that the template closes is left open."""
        text = template.render_prepared(prepared, tools, prompt=True)
        if thinking and (begun := self.turn.begun_in(text)) and not self.turn.is_open(begun):
            return text.removesuffix(begun) + self.turn.opening.lstrip()
        return text

    def write(self, message: Message, begun: str) -> str:
        """The turn that says `message` after a prompt that has `begun` it, through the token that ends it."""
        turn, calls = self.turn, message.get("tool_calls") or ()
        self._check(len(calls))
        marked, thought, text = self.parts(message)
        if self.template.thought_key:
            written = self._whole({**message, "content": text, "reasoning_content": thought})
        else:
            written = self._whole({**message, "content": marked + text, "reasoning_content": ""})
            if not written.removeprefix(turn.header).startswith(marked):
                # The template takes the thought out, or writes an empty one of its own.
                without = self._whole({**message, "content": text, "reasoning_content": ""})
                written = marked + without.removeprefix(turn.empty)
        return turn.after(begun, written) + (self.call_end if calls else self.end)

    def read(self, text: str, begun: str, tools: Sequence[Tool] = (), whole: bool = True) -> Reply:
        """The inverse of `write`. Unless the text is `whole`, what may yet be markup is held back."""
        marked, thought, rest = self.turn.split(text, begun, whole)
        words, calls = self.calls.read(rest, tools) if tools else (rest, ())
        answer = words if calls else self.turn.text_in(rest, whole)
        return Reply(answer, tool_calls=calls, thought=thought, marked_thought=marked)

    def lead(self, begun: str) -> str:
        """What stands before an answer in words that follows no thought."""
        return "" if self.plain else self.turn.after(begun, self.turn.empty + self.turn.header)

    def frame(self, constraint: Constraint, begun: str) -> Frame:
        """The markup around a reply under `constraint`."""
        turn, calls = self.turn, self.calls
        call_lead = turn.after(begun, turn.empty.rstrip() + calls.lead)
        call_end = self.call_end if self.call_end != self.end else ""
        if self.plain:
            bare, single = TurnSyntax(turn.opening, turn.closing), replace(calls, between=None)
            if constraint.kind != "required" or calls.opening + calls.middle == PLAIN.opening + PLAIN.middle:
                return Frame(bare, single, call_end=call_end)
            return Frame(bare, single, begun, "", call_lead, call_end)
        # A pattern that spells out a thought takes the place of the empty one.
        spells_thought = constraint.kind == "regex" and has_mark(constraint.source) and not begun
        return Frame(
            turn, calls, begun, turn.header if spells_thought else self.lead(begun), call_lead, call_end
        )

    def parts(self, message: Message) -> Split:
        """A message's thought, which is under `reasoning_content` or at the start of its text."""
        turn, text = self.turn, message.get("content") or ""
        if thought := message.get("reasoning_content"):
            return Split(turn.opening + thought + turn.closing, thought, text)
        for opening, closing in (turn.marks, ("<think>", "</think>")) if turn.thinks else ():
            inside, closed, rest = text.partition(closing)
            if closed or text.lstrip().startswith(opening):
                thought = inside.lstrip().removeprefix(opening)
                as_given = (opening, closing) == turn.marks and closed and not self.template.thought_key
                gap = rest[: len(rest) - len(rest.lstrip())]
                marked = (
                    opening + thought + closing + gap
                    if as_given
                    else turn.opening + thought.strip() + turn.closing
                )
                return Split(marked, thought.strip(), rest.lstrip())
        return Split("", "", text)

    def _earlier(self, message: Message) -> Message:
        """The template decides how long an earlier thought stays."""
        if message["role"] != "assistant" or not isinstance(message.get("content") or "", str):
            return message
        if self.template.thought_key:
            _, thought, text = self.parts(message)
            return {**message, "content": text, "reasoning_content": thought}
        if message.get("reasoning_content") and not self.turn.empty:
            marked, _, text = self.parts(message)
            return {**message, "content": marked + text}
        return message

    def _whole(self, message: Message) -> str:
        """A turn is the same after any messages, but for what their prompt has begun."""
        has_calls = bool(message.get("tool_calls"))
        written = self.template.answer([message], SAMPLE_TOOLS if has_calls else ()).removeprefix(
            self.turn.role
        )
        before, ended, _ = written.partition(self.call_end if has_calls else self.end)
        return before if ended else written.rstrip()

    def _check(self, calls: int) -> None:
        """Some templates would drop all but the first in silence."""
        if calls > 1 and self.calls.between is None:
            raise ValueError(f"it writes one call in a turn, and this turn has {calls}")

    def _learn_calls(self) -> CallSyntax | None:
        self.call_end = self.end
        if not self.template.shows("4321", [said(calls=[("sample_tool", {"key_b": 4321})])], SAMPLE_TOOLS):
            return None
        self.call_end = end_of_call(self.template, self._control, self.end)
        return learn_calls(self.template, self.turn, self.call_end)
