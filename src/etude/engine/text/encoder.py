"""A template's text to token ids. Only the template can write control tokens: in a message they stay text.

Before a message is rendered, the characters of each control token in it are hidden behind a stand-in.
"""

import re
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from etude.core.token_ids import TokenIds
from etude.utils.sequences import common_prefix

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode reserves these two noncharacters for a program's internal use.
_STAND_IN = re.compile("\ufdd0(\\d+)\ufdd1")


class Encoder:
    """The special tokens and those `declared` as ends are the control tokens, which `control` finds.

    Wherever a text `hides` something, each stretch between its control tokens is tokenised alone.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", declared: Collection[int]) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        self._ids = {token.content: n for n, token in self._added.items() if token.special or n in declared}
        self.control = re.compile(f"({_any_of(self._ids)})")
        self._to_hide = re.compile(f"{_any_of(self._ids)}|\ufdd0")
        self._hidden = [*self._ids, "\ufdd0"]
        self._stand_ins = {text: f"\ufdd0{n}\ufdd1" for n, text in enumerate(self._hidden)}
        self._ending = lru_cache(maxsize=8)(self.encode)

    def hide(self, value: object) -> Any:
        """A text, or anything else that JSON holds."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        return self._to_hide.sub(lambda m: self._stand_ins[m[0]], value) if isinstance(value, str) else value

    def encode(self, text: str, hides: bool = False) -> tuple[int, ...]:
        if not hides:
            return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        ids: list[int] = []
        for piece in self.control.split(text):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += self.encode_as_text(_STAND_IN.sub(lambda match: self._hidden[int(match[1])], piece))
        return tuple(ids)

    def encode_as_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )

    def extend(self, earlier: bytes, ids: TokenIds, text: bytes, hides: bool) -> TokenIds:
        """The ids of `text`, given the `ids` of an `earlier` text. Both are in UTF-8.

        The tokenizer first splits a text at its added tokens, and then treats each piece alone. So the ids
        are the same up to the last control token that the two texts share.
        """
        found = self._last_boundary.match(text, 0, common_prefix(earlier, text))
        if found and 2 * (start := found.start(1)) > len(earlier):
            ending = self._ending(earlier[start:].decode(), hides)
            kept = len(ids) - len(ending)
            if ending[0] == self._ids[found[1].decode()] and ids[kept:] == ending:
                return ids[:kept] + self.encode(text[start:].decode(), hides)
        return TokenIds(self.encode(text.decode(), hides))

    @cached_property
    def _last_boundary(self) -> re.Pattern[bytes]:
        """Of the control tokens that the tokenizer finds wherever they stand, whatever is around them."""
        contents = [token.content for token in self._added.values()]
        listed, endings = "\0".join(contents), {text[n:] for text in contents for n in range(len(text))}
        boundaries = [
            text
            for text, n in self._ids.items()
            if self._tokenizer.is_fast
            and not (self._added[n].normalized or self._added[n].single_word)
            and text == text.strip()
            and listed.count(text) == 1
            and not any(text[:end] in endings for end in range(1, len(text)))
        ]
        return re.compile(f"(?s).*({_any_of(boundaries)})".encode())


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
