"""Makes a prompt from the nearest earlier one. Its ids are always those of rendering and tokenising afresh.

Messages that the two share are not prepared again, and text that they share is not tokenised again. Where the
template's source shows that it cannot rewrite earlier turns, the middle of the history is not rendered again.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING

from etude.core.constraint import Tool
from etude.core.images import Patch, in_parts
from etude.core.messages import copied
from etude.core.policy import Message
from etude.core.token_ids import TokenIds
from etude.engine.text.encoder import Encoder
from etude.engine.text.prompt_cache import Prompt, PromptCache, key_of
from etude.engine.text.renderer import Renderer
from etude.utils.errors import RunError, describe
from etude.utils.sequences import common_prefix

if TYPE_CHECKING:
    from etude.engine.model.image_format import ImageFormat

# What a second call of the template costs, in messages.
_CALL_COST = 4
_NO_PROMPT = Prompt((), [], [], b"", TokenIds(), [], TokenIds())


class Prompts:
    def __init__(self, renderer: Renderer, encoder: Encoder, images: "ImageFormat | None") -> None:
        self._renderer, self._encoder, self._images = renderer, encoder, images
        self._cache = PromptCache()

    def ids(self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool) -> TokenIds:
        with refusals():
            listed, images = json.dumps(tools), [url for m in messages for url in m.get("images", ())]
            template = self._renderer.template_for(messages, tools)
            key = ((listed, thinking, id(template), bool(images)), *map(key_of, messages))
            earlier, shared = self._cache.nearest(key)
            if earlier and shared == len(key) == len(earlier.key):
                return earlier.ids
            earlier, kept = (earlier, shared - 1) if earlier and shared else (_NO_PROMPT, 0)

            prepared, hides = list(earlier.messages[:kept]), list(earlier.hides[:kept])
            for message in messages[kept:]:
                marked = in_parts(message, {"type": "image"}) if images and self._images else message
                safe, hidden = self.hide(marked)
                prepared.append(self._renderer.prepared(safe, template))
                hides.append(hidden)
            given = json.loads(listed)
            tools = self._encoder.hide(given)

            render = partial(self._renderer.prompt, template, tools=tools, thinking=thinking)
            middle = range(0) if images else self._renderer.middle(template, prepared[:kept], tools)
            text = _text(render, prepared, earlier, middle)
        if images:
            text = self._expanded(text, images)
        if any(hides) != any(earlier.hides):
            earlier = _NO_PROMPT
        with refusals():
            text_ids = self._encoder.extend(
                earlier.text, earlier.text_ids, text, any(hides) or tools != given
            )
        ids = self._with_patches(text_ids, images, earlier) if images else text_ids
        self._cache.add(Prompt(key, prepared, hides, text, text_ids, images, ids))
        return ids

    def hide(self, message: Message) -> tuple[Message, bool]:
        """A copy that spells no control token, and whether the message did.

        The marks around the model's own thought stay marks, even where they are control tokens.
        """
        given = copied(message)
        hide, text = self._encoder.hide, given.get("content")
        safe, (opening, closing) = hide(given), self._renderer.turn.marks
        hidden = safe != given
        if given["role"] == "assistant" and isinstance(text, str) and safe["content"] != text:
            thought, closed, rest = text.removeprefix(opening).partition(closing)
            if closed and text.startswith(opening):
                safe["content"] = opening + hide(thought) + closing + hide(rest)
        return safe, hidden

    def _expanded(self, text: bytes, images: Sequence[str]) -> bytes:
        if not self._images:
            raise RunError("only a local vision-language model is shown images. Or choose a view in text")
        first, *rest = text.split(self._images.placeholder.encode())
        if len(rest) != len(images):
            raise RunError(f"the chat template has a place for {len(rest)} of the {len(images)} images")
        expansions = (self._images.expansion(url).text.encode() for url in images)
        return first + b"".join(own + after for own, after in zip(expansions, rest, strict=True))

    def _with_patches(self, text_ids: TokenIds, images: Sequence[str], earlier: Prompt) -> TokenIds:
        assert self._images
        patch_id, expansion = self._images.patch_id, self._images.expansion
        kept = (
            common_prefix(earlier.text_ids, text_ids)
            if images[: len(earlier.images)] == earlier.images
            else 0
        )
        places = [(url, n) for url in images for n in range(expansion(url).patches)]
        if text_ids.count(patch_id) != len(places):
            raise RunError("a message spells the token that stands for an image's patch")
        patches = starmap(Patch, places[text_ids[:kept].count(patch_id) :])
        return earlier.ids[:kept] + tuple(
            next(patches) if token == patch_id else token for token in text_ids[kept:]
        )


def _text(
    render: Callable[[Sequence[Message]], str], messages: Sequence[Message], earlier: Prompt, middle: range
) -> bytes:
    """Both histories are rendered without their `middle`, and the earlier text changes as the result does."""
    if 2 * len(middle) > len(earlier.messages) + _CALL_COST:
        # A template may refuse the messages that meet where the middle was.
        with suppress(Exception):
            old, new = (
                render([*each[: middle.start], *each[middle.stop :]]).encode()
                for each in (earlier.messages, messages)
            )
            same = common_prefix(old, new)
            if earlier.text.endswith(old[same:]):
                return earlier.text[: len(earlier.text) - len(old) + same] + new[same:]
    return render(messages).encode()


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(f"the chat template refused the messages: {describe(error)}") from error
