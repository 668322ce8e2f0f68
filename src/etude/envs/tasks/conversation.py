"""Messages and pictures as task files hold them, in the form that a policy takes. Raises ValueError.

Unlike the reader of `data`, whose spellings it shares, it keeps pictures and leaves calls as written.
"""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.core.images import clean_images, with_images
from etude.data.files.cells import is_given, value_in
from etude.data.formats.blocks import TEXT_BLOCKS
from etude.data.formats.messages import ROLES

_KEPT = ("name", "tool_calls", "tool_call_id", "reasoning_content")
_WITHOUT_CONTENT = ("id", "type", "weight", "loss", "train")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_PICTURE_FILES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
# verl and LLaVA mark the place of a picture so.
_PLACEHOLDER = "<image>"


def is_conversation(value: object) -> bool:
    """A list of messages or of one message's parts, perhaps in a table's cell."""
    listed = value_in(value)
    return isinstance(listed, list) and bool(listed) and all(map(_is_message_or_part, listed))


def read_conversation(value: object, pictures: list[str]) -> list[dict[str, Any]]:
    """Each mark of a picture takes the next of the task's own `pictures` out of that list."""
    listed = value_in(value)
    if all(map(_is_part, listed)):
        listed = [{"content": listed}]
    return [_message(each, pictures) for each in listed]


def read_pictures(value: object) -> list[str]:
    """As data URLs. Text that names no picture, such as a container's image, gives none."""
    value = value_in(value)
    listed = value if isinstance(value, list) else [value]
    return [_picture(each) for each in listed if _is_picture(each)]


def _is_message_or_part(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    shapes = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return any(value.keys() >= keys for keys in shapes) or value.keys() == {"content"} or _is_part(value)


def _is_part(value: Mapping[str, object]) -> bool:
    return value.get("type") in (*TEXT_BLOCKS, *_IMAGE_PARTS)


def _is_picture(value: object) -> bool:
    if isinstance(value, str):
        is_url = value.startswith(("data:image/", "http://", "https://"))
        return is_url or value.lower().endswith(_PICTURE_FILES)
    return isinstance(value, bytes | Mapping)


def _message(given: Mapping[str, object], pictures: list[str]) -> dict[str, Any]:
    rest = {key: value for key, value in given.items() if is_given(value)}
    named = rest.pop("role", None) or rest.pop("from", "user")
    if (role := ROLES.get(str(named).strip().lower())) is None:
        raise ValueError(f"a message has the role {named!r:.40}")
    content = rest.pop("content" if "content" in rest else "value", "")
    text, images = _content(content if isinstance(content, list) else [content], pictures)
    images += read_pictures(rest.pop("images", []))
    while pictures and _PLACEHOLDER in text:
        text = text.replace(_PLACEHOLDER, "", 1).strip()
        images.append(pictures.pop(0))
    if unread := [key for key in rest if key not in (*_KEPT, *_WITHOUT_CONTENT)]:
        raise ValueError(f"a message has the key {unread[0]!r:.40}, which cannot be shown")
    if "tool_calls" in rest and not _are_calls(rest["tool_calls"]):
        raise ValueError("a message's tool_calls must be a list of calls, each with a name and arguments")
    kept = {key: rest[key] for key in _KEPT if key in rest}
    return with_images({"role": role, "content": text, **kept}, images)


def _are_calls(calls: object) -> bool:
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        return False
    functions = [call.get("function", call) for call in calls]
    return all(isinstance(each, Mapping) and each.keys() >= {"name", "arguments"} for each in functions)


def _content(parts: Sequence[object], pictures: list[str]) -> tuple[str, list[str]]:
    texts, images = [], []
    for part in parts:
        if not isinstance(part, Mapping):
            texts.append(str(part))
        elif part.get("type") in _IMAGE_PARTS:
            if source := _source(part):
                images.append(_picture(source))
            elif pictures:
                images.append(pictures.pop(0))
            else:
                raise ValueError("a message has an image part, but no picture for it")
        elif part.get("type", "text") in TEXT_BLOCKS and is_given(text := part.get("text")):
            texts.append(str(text))
        elif part.get("text") != "":
            raise ValueError(
                f"a message has a part of the type {part.get('type')!r:.40}, which cannot be shown"
            )
    return "\n".join(texts), images


def _source(holder: Mapping[str, object]) -> object:
    names = ("bytes", "image", "image_url", "url", "path", "source", "data")
    return next(filter(None, map(holder.get, names)), None)


def _picture(source: object) -> str:
    while isinstance(source, Mapping):
        encoded = source.get("type") == "base64"  # Anthropic's form
        source = base64.b64decode(str(source.get("data"))) if encoded else _source(source)
    if isinstance(source, str) and not source.startswith(("data:", "http://", "https://")):
        source = Path(source.removeprefix("file://"))
        if not source.is_file():
            raise ValueError(f"there is no picture {str(source)!r:.200}, from the working folder")
    try:
        return clean_images([source])[0]
    except (OSError, TypeError) as error:
        raise ValueError(f"a picture cannot be read: {error}") from None
