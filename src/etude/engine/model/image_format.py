"""How a vision-language model's own processor turns an image into tokens and pixels. It needs no weights."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from PIL.Image import Image
from transformers import (
    PROCESSOR_MAPPING,
    AutoImageProcessor,
    BaseImageProcessor,
    BatchFeature,
    Idefics3Processor,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from etude.core.images import MAX_PATCHES, opened
from etude.engine.model.pixtral import PixtralProcessor
from etude.engine.settings import ModelSettings
from etude.utils.errors import RunError, UsageError

# These cut an image into square tiles, and add one more that shows all of it.
_TILED = ("idefics3", "smolvlm")


@dataclass(frozen=True)
class Expansion:
    """The text that stands for an image, with its number of patches. Qwen's models also need its `grid`."""

    text: str
    patches: int
    grid: tuple[int, ...]


class ImageFormat:
    """A template writes `placeholder` for an image. In its expansion, each vector has the id `patch_id`.

    The processor is loaded for the first image, so that text needs none of its files or libraries.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        settings: ModelSettings,
        source: Mapping[str, Any],
    ) -> None:
        self.patch_id: int = config.image_token_id
        self._config, self._tokenizer, self._settings, self._source = config, tokenizer, settings, source
        self._tile = _tile_edge(config, settings) if config.model_type in _TILED else None
        self._saved, _ = ProcessorMixin.get_processor_dict(**source)
        self.chat_template: str | None = self._saved.pop("chat_template", None)
        if self._tile:
            self._saved["image_seq_len"] = (self._tile // _step(config)) ** 2
        self.expansion = lru_cache(maxsize=2**14)(self._expand)
        self.pixels = lru_cache(maxsize=4)(self._process)

    @property
    def placeholder(self) -> str:
        return self._processor.image_token

    @property
    def advice(self) -> list[str]:
        """How to give the model its images outside Etude, where its saved processor would do otherwise."""
        edge, tile = self._settings.image_size, self._tile
        if tile and self._settings.image_tiles and edge != tile:
            return [
                "It saw an image in as many tiles as that fills. Give the processor the least multiple "
                f"of {tile} that holds the image as size, and for one tile do_image_splitting=False."
            ]
        return (
            [f"It saw images of at most {edge} pixels a side, so shrink larger ones."]
            if edge and not tile
            else []
        )

    def save(self, folder: Path) -> None:
        """The processor's files, if the model came with them."""
        try:
            processor = self._processor
        except UsageError:
            return
        processor.image_processor.save_pretrained(folder)
        saved = {**self._saved, "image_processor": json.loads(processor.image_processor.to_json_string())}
        saved.setdefault("processor_class", PROCESSOR_MAPPING[type(self._config)].__name__)
        (folder / "processor_config.json").write_text(json.dumps(saved, indent=2), encoding="utf-8")

    @cached_property
    def _processor(self) -> ProcessorMixin:
        sizes: dict[str, object] = {}
        if self._tile:
            sizes["max_image_size"] = {"longest_edge": self._tile}
            if not self._settings.image_tiles or self._settings.image_size == self._tile:
                sizes |= {"do_image_splitting": False, "size": sizes["max_image_size"]}
        try:
            return self._around(AutoImageProcessor.from_pretrained(backend="pil", **sizes, **self._source))
        except (OSError, ValueError, ImportError, KeyError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"The image processor of {self._settings.name} did not load: {reason}"
            ) from error

    def _around(self, images: BaseImageProcessor) -> ProcessorMixin:
        """The model's processor without its parts for video and sound, which need further libraries."""
        if self._config.vision_config.model_type == "pixtral":
            return PixtralProcessor(self._saved, images, self._tokenizer)
        # SmolVLM's own class writes the same, and needs a library that only videos use.
        kind = Idefics3Processor if self._tile else PROCESSOR_MAPPING[type(self._config)]
        # A processor may add tokens to its tokenizer.
        parts = {"image_processor": images, "tokenizer": copy.deepcopy(self._tokenizer)}
        unchecked: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        return unchecked.from_dict(self._saved | dict.fromkeys(kind.get_attributes()) | parts)

    def _process(self, url: str) -> BatchFeature:
        """With the ids of the image's expansion."""
        image = opened(url)
        if self._settings.image_size and not self._tile:
            image.thumbnail((self._settings.image_size,) * 2)
        return self._processor(
            text=self.placeholder,
            images=[image],
            add_special_tokens=False,
            return_tensors="pt",
            **self._tiling(image),
        )

    def _tiling(self, image: Image) -> dict[str, object]:
        """As many tiles as the image fills. The processor's own default would enlarge a small one to 17."""
        images = self._processor.image_processor
        if not self._tile or not images.do_image_splitting:
            return {}
        tiles = -(
            -min(max(image.size), self._settings.image_size or images.size["longest_edge"]) // self._tile
        )
        return {"size": {"longest_edge": tiles * self._tile}, "do_image_splitting": tiles > 1}

    def _expand(self, url: str) -> Expansion:
        found = self.pixels(url)
        ids = found["input_ids"][0].tolist()
        if (patches := ids.count(self.patch_id)) > MAX_PATCHES:
            raise RunError(
                f"an image takes {patches:,} tokens, and the limit is {MAX_PATCHES}. Lower model.image_size"
            )
        grid = found["image_grid_thw"][0].tolist() if "image_grid_thw" in found else ()
        return Expansion(
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False), patches, tuple(grid)
        )


def _step(config: PreTrainedConfig) -> int:
    """The pixels along the edge of what becomes one vector."""
    return config.vision_config.patch_size * config.scale_factor


def _tile_edge(config: PreTrainedConfig, settings: ModelSettings) -> int:
    native = config.vision_config.image_size
    edge = min(settings.image_size or native, native)
    if edge % _step(config):
        raise UsageError(f"model.image_size must be a multiple of {_step(config)}, or over {native}.")
    return edge
