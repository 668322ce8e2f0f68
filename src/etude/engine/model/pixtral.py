"""Mistral 3's layout of an image. Transformers' processor for it cannot be imported without torchvision."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image
from transformers import BaseImageProcessor, BatchFeature, PreTrainedTokenizerBase


class PixtralProcessor:
    """`saved` is the processor's configuration. A mark follows each row of patches, and another the last."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        image_processor: BaseImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self.image_processor, self._tokenizer = image_processor, tokenizer
        self.image_token: str = saved.get("image_token", "[IMG]")
        self._break = saved.get("image_break_token", "[IMG_BREAK]")
        self._end = saved.get("image_end_token", "[IMG_END]")
        self._step = saved.get("patch_size", 16) * saved.get("spatial_merge_size", 1)

    def __call__(
        self, text: str, images: Sequence[Image], return_tensors: str, **options: object
    ) -> BatchFeature:
        pixels = self.image_processor(images, patch_size=self._step, return_tensors=return_tensors)
        whole, *rest = text.split(self.image_token)
        for (height, width), after in zip(pixels["image_sizes"].tolist(), rest, strict=True):
            rows = [self.image_token * (width // self._step)] * (height // self._step)
            whole += self._break.join(rows) + self._end + after
        return BatchFeature({**pixels, **self._tokenizer([whole], return_tensors=return_tensors, **options)})
