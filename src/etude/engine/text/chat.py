"""Messages to token ids and back, for imitation, play, serving and export alike.

A template may rewrite earlier turns as it likes. Only the template can write control tokens: the same
characters inside a message stay text.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from etude.core.constraint import Constraint, Tool
from etude.core.policy import Message, Reply
from etude.core.token_ids import TokenIds
from etude.engine.constraints.choices import ChoiceTrie
from etude.engine.constraints.grammar import Grammar, Vocabulary
from etude.engine.text.encoder import Encoder
from etude.engine.text.prompts import Prompts, refusals
from etude.engine.text.renderer import Renderer
from etude.engine.text.template import said

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from etude.engine.model.image_format import ImageFormat

# Enough for the marks of a thought, even if each byte is a token.
_MARK_TOKENS = 48


class Chat:
    """`end_id` closes a turn, or `call_end_id` after calls. Any of `stop_ids` ends a reply."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template_args: Mapping[str, object],
        eos_ids: Sequence[int] = (),
        images: "ImageFormat | None" = None,
        chat_format: str = "template",
    ) -> None:
        self.tokenizer, self.images = tokenizer, images
        added, declared = tokenizer.added_tokens_decoder, {tokenizer.eos_token_id, *eos_ids} - {None}
        self._encoder = Encoder(tokenizer, declared)
        ends = [added[n].content for n in declared if n in added]
        self.renderer = Renderer(
            tokenizer, template_args, self._encoder.control, ends, chat_format == "plain"
        )
        self.end_id, self.call_end_id = tokenizer.convert_tokens_to_ids(
            [self.renderer.end, self.renderer.call_end]
        )
        self.syntax = self.renderer.calls
        self.stop_ids = frozenset({self.end_id, self.call_end_id, *declared})
        self._prompts = Prompts(self.renderer, self._encoder, images)
        self._markup = lru_cache(maxsize=64)(self._encode_after)
        self.piece = lru_cache(maxsize=2**16)(self._piece)
        self._choice = lru_cache(maxsize=2**14)(self._encode_choice)
        self.trie = lru_cache(maxsize=1024)(self._build_trie)
        self.grammar = lru_cache(maxsize=256)(self._build_grammar)

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinking: bool = False
    ) -> TokenIds:
        """With `thinking`, a thought that the template closes is left open."""
        return self._prompts.ids(messages, tools, thinking)

    def exchange(
        self, messages: Sequence[Message], tools: Sequence[Tool], reply: Reply
    ) -> tuple[TokenIds, tuple[int, ...]]:
        """A prompt, and the ids that would have written `reply` after it, with the end of the turn."""
        message = said(reply.text, [(call.name, call.arguments) for call in reply.tool_calls], reply.thought)
        prompt = self.prompt(messages, tools, thinking=bool(self.renderer.parts(message).thought))
        begun = self.begun(prompt)
        with refusals():
            safe, hides = self._prompts.hide(message)
            text = self.renderer.write(safe, begun)
        return prompt, self._encode_after(begun, text, hides)

    def begun(self, prompt: Sequence[int]) -> str:
        """The marks of a thought with which `prompt` ends."""
        turn = self.renderer.turn
        return turn.begun_in(self.decode(prompt[-_MARK_TOKENS:])) if turn.thinks else ""

    def before_choices(self, prompt: TokenIds) -> TokenIds:
        """With the markup that stands before any answer. A space there joins the answer's first token."""
        lead = self.renderer.lead(begun := self.begun(prompt)).rstrip(" ")
        return prompt + self._markup(begun, lead) if lead else prompt

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(
            [token for token in ids if token >= 0],
            skip_special_tokens=False,
            clean_up_tokenization_spaces=False,
        )

    def written(self, ids: Sequence[int]) -> str:
        """What `ids` add to a prompt. Some tokenizers drop the space of a text's first token."""
        return self.decode([self.end_id, *ids])[len(self.decode([self.end_id])) :]

    def _piece(self, token: int) -> str:
        return self.written([token])

    def _encode_after(self, begun: str, text: str, hides: bool = False) -> tuple[int, ...]:
        """As it is split at the end of a prompt. Some tokenizers would add a space to a text of its own."""
        for context in (self.renderer.turn.role + begun, self.renderer.end):
            before, ids = self._encoder.encode(context, hides), self._encoder.encode(context + text, hides)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self._encoder.encode(text, hides)

    def _build_trie(self, choices: tuple[str, ...], begun: str) -> ChoiceTrie:
        if self.renderer.plain:
            return ChoiceTrie(
                [(choice, tuple(self._encoder.encode_as_text(choice))) for choice in choices], self.end_id
            )
        trailer = self.renderer.turn.trailer
        end = self._encode_after(begun, trailer)[0] if trailer else self.end_id
        return ChoiceTrie([(choice, self._choice(choice, begun)) for choice in choices], end)

    def _encode_choice(self, choice: str, begun: str) -> tuple[int, ...]:
        lead, safe = self.renderer.lead(begun), self._encoder.hide(choice)
        markup = lead.rstrip(" ")
        return self._encode_after(begun + markup, lead.removeprefix(markup) + safe, safe != choice)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.end_id, self.call_end_id)

    def _build_grammar(self, constraint: Constraint, begun: str) -> Grammar:
        return Grammar(constraint, self.renderer.frame(constraint, begun), self._vocabulary)
