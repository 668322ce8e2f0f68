"""Pictures. Everywhere they are data URLs, and a message lists its own under `images`, ahead of its text."""

import base64
import binascii
import hashlib
import io
import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES, MAX_PIXELS, MAX_IMAGES = 10 * 2**20, 25_000_000, 16
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PLACE_BITS = 12
MAX_PATCHES = 2**_PLACE_BITS


def clean_images(images: Iterable[object] | None) -> tuple[str, ...]:
    """Each may be a data URL, a file's bytes or `Path`, a Pillow image or an array of pixels."""
    if isinstance(images, str | bytes) or hasattr(images, "shape") or not isinstance(images, Iterable | None):
        raise TypeError("images must be a list, even of one")
    listed = list(images or ())
    if len(listed) > MAX_IMAGES:
        raise ValueError(f"there are {len(listed)} images, over the limit of {MAX_IMAGES}")
    return tuple(_checked(each) if isinstance(each, str) else _url_of(_bytes_of(each)) for each in listed)


def opened(url: str) -> "Image":
    return _decoded(base64.b64decode(url.partition(",")[2]))


def plain_message(message: dict[str, Any]) -> dict[str, Any]:
    """With OpenAI's list of parts made into a text and `images`."""
    content, images = message.get("content"), message.get("images")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        urls = [part["image_url"]["url"] for part in content if part.get("type") == "image_url"]
        if urls:
            texts = [part["text"] for part in content if part.get("type") != "image_url"]
            message, images = {**message, "content": "\n".join(texts)}, urls
    return message if images is None else with_images(message, clean_images(images))


def with_images(message: Mapping[str, object], images: Iterable[str]) -> dict[str, Any]:
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | ({"images": listed} if (listed := list(images)) else {})


def in_parts(message: Mapping[str, Any], part: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """In OpenAI's form, or with `part` for each image."""
    parts = [part or {"type": "image_url", "image_url": {"url": url}} for url in message.get("images", ())]
    text = {"type": "text", "text": message.get("content") or ""}
    return with_images(message, ()) | ({"content": [*parts, text]} if parts else {})


@lru_cache(maxsize=256)
def key_of(url: str) -> int:
    """50 bits of a hash of its content."""
    return int.from_bytes(hashlib.blake2b(url.encode(), digest_size=7).digest(), "big") >> 6


class Patch(int):
    """The token id of one of the vectors that an image becomes. It is negative, and comes from the image's
    key, so prefixes are shared only where images are equal. It carries its image to wherever it is sent.
    """

    def __new__(cls, url: str, place: int) -> Self:
        patch = super().__new__(cls, -1 - (key_of(url) << _PLACE_BITS | place))
        vars(patch)["picture"] = _pictures.setdefault(key_of(url), _Picture(url))
        return patch

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, (vars(self)["picture"].url, parts_of(self)[1])

    def __deepcopy__(self, memo: object) -> Self:
        return self


def parts_of(token: int) -> tuple[int, int]:
    """A patch's image key, and its place in that image."""
    return divmod(-1 - token, 1 << _PLACE_BITS)


def url_of(key: int) -> str:
    """Of an image that some patch still refers to."""
    return _pictures[key].url


class _Picture:
    def __init__(self, url: str) -> None:
        self.url = url


_pictures: WeakValueDictionary[int, _Picture] = WeakValueDictionary()


@lru_cache(maxsize=256)
def _checked(url: str) -> str:
    head, _, data = url.partition(",")
    if not (head.startswith("data:image/") and head.endswith(";base64")):
        raise ValueError(f"an image must be a data URL, and nothing is fetched: {url!r:.60}")
    try:
        return _url_of(base64.b64decode(data[: 2 * MAX_BYTES]))
    except binascii.Error:
        raise ValueError("an image's data URL is not in base 64") from None


def _bytes_of(image: object) -> bytes:
    from PIL import Image

    if isinstance(image, bytes):
        return image
    if isinstance(image, os.PathLike):
        with Path(image).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    if not isinstance(image, Image.Image) and not hasattr(image, "__array_interface__"):
        raise TypeError(f"{type(image).__name__} is not an image")
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _url_of(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise ValueError(f"an image is over the limit of {MAX_BYTES // 2**20} MiB")
    return f"data:image/{str(_decoded(data).format).lower()};base64,{base64.b64encode(data).decode()}"


def _decoded(data: bytes) -> "Image":
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
    except Image.DecompressionBombError:
        raise ValueError(f"an image has over {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError):
        raise ValueError(f"an image is damaged, or is none of {', '.join(FORMATS)}") from None
    return image
