"""A vision-language model's frozen encoder. Its vectors enter the language model in place of patches' ids."""

import inspect
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from etude.core.images import parts_of, url_of
from etude.engine.device.transfer import to_device
from etude.engine.forward.packing import Indices
from etude.engine.model.image_format import ImageFormat
from etude.engine.model.layers import connector_of, language_model
from etude.utils.errors import UsageError

MAX_BYTES = 256 * 2**20
_ATTRIBUTE = "_etude_vision"


@dataclass(frozen=True)
class _Encoded:
    """`rows` has the vectors, or with a trained connector the numbers of its outputs for `inputs`.

    Qwen3-VL adds each of `deepstack` to the output of one of its first layers.
    """

    rows: Tensor
    deepstack: list[Tensor]
    inputs: list[tuple[tuple[object, ...], dict[str, object]]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        given = [x for args, kwargs in self.inputs for x in (*args, *kwargs.values())]
        return sum(x.nbytes for x in (self.rows, *self.deepstack, *given) if isinstance(x, Tensor))


class VisionEncoder:
    """Each image is encoded alone, so its vectors never depend on a batch. `encoded` counts the images.

    In the layers with one of the windows in `attends_both_ways`, an image's patches all see each other.
    """

    def __init__(self, model: PreTrainedModel, images: ImageFormat, trains_connector: bool) -> None:
        self.encoded = 0
        self.attends_both_ways = _windows_of_blocks(model)
        self._images, self._trains_connector = images, trains_connector
        self._kept: OrderedDict[int, _Encoded] = OrderedDict()
        self._kept_bytes = 0
        language_model(model).register_forward_pre_hook(_insert, with_kwargs=True)
        vars(model)[_ATTRIBUTE] = self

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of the model share one encoder."""
        return self

    def inputs(self, model: PreTrainedModel, tokens: Indices) -> dict[str, object]:
        """The model's arguments for rows of `tokens`."""
        is_patch = tokens < 0
        ids = to_device(np.where(is_patch, self._images.patch_id, tokens), model.device)
        if not is_patch.any():
            return {"input_ids": ids}
        keys, places = zip(*map(parts_of, tokens[is_patch].tolist()), strict=True)
        found = {key: self._encode(model, key) for key in dict.fromkeys(keys)}
        firsts = dict(zip(found, np.cumsum([0, *(len(each.rows) for each in found.values())]), strict=False))
        rows = to_device(np.array([firsts[key] for key in keys]) + places, model.device)
        levels = zip(*([self._vectors(model, each), *each.deepstack] for each in found.values()), strict=True)
        vectors = [torch.cat(level).index_select(0, rows) for level in levels]
        return {"input_ids": ids, "etude_images": (to_device(is_patch, model.device), *vectors)}

    def stock_masks(self, model: PreTrainedModel, tokens: Indices) -> dict[str, Tensor]:
        """What Transformers' own attention needs, to let patches see each other."""
        if not self.attends_both_ways or tokens.min() >= 0:
            return {}
        name = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
        return {name: to_device((tokens < 0).astype(np.int64), model.device)}

    @staticmethod
    def has_grid_positions(model: PreTrainedModel) -> bool:
        return hasattr(model.base_model, "get_vision_position_ids")

    def grid_positions(self, model: PreTrainedModel, ids: Indices) -> Indices:
        """Qwen's three rotary positions for each token of a sequence: time, row and column."""
        offsets, advance = np.zeros((3, len(ids)), np.int64), (ids >= 0).astype(np.int64)
        for first in np.flatnonzero(np.diff(ids < 0, prepend=False) & (ids < 0)).tolist():
            grid = self._images.expansion(url_of(parts_of(int(ids[first]))[0])).grid
            merged = model.config.vision_config.spatial_merge_size
            own = model.base_model.get_vision_position_ids(0, torch.tensor(grid), 1, merged).numpy()
            end = min(first + own.shape[1], len(ids))
            offsets[:, first:end], advance[end - 1] = own[:, : end - first], own.max() + 1
        return np.cumsum(advance) - advance + offsets

    def _vectors(self, model: PreTrainedModel, image: _Encoded) -> Tensor:
        if not self._trains_connector:
            return image.rows
        connector = model.get_submodule(connector_of(model))
        outputs = [connector(*args, **kwargs).flatten(0, -2) for args, kwargs in image.inputs]
        return torch.cat(outputs).index_select(0, image.rows)

    def _encode(self, model: PreTrainedModel, key: int) -> _Encoded:
        if key not in self._kept:
            run = self._up_to_connector if self._trains_connector else self._whole
            self._kept[key] = run(model, url_of(key))
            self._kept_bytes += self._kept[key].nbytes
            self.encoded += 1
            while self._kept_bytes > MAX_BYTES and len(self._kept) > 1:
                self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
        self._kept.move_to_end(key)
        return self._kept[key]

    @torch.no_grad()
    def _whole(self, model: PreTrainedModel, url: str) -> _Encoded:
        encode = model.base_model.get_image_features
        taken = inspect.signature(encode).parameters
        pixels = self._images.pixels(url).to(device=model.device, dtype=model.dtype)
        found = encode(**{name: x for name, x in pixels.items() if name in taken}, return_dict=True)
        deepstack = getattr(found, "deepstack_features", None) or ()
        return _Encoded(_rows(found.pooler_output), list(map(_rows, deepstack)))

    def _up_to_connector(self, model: PreTrainedModel, url: str) -> _Encoded:
        """The connector's outputs are replaced by their numbers, since a model may go on to reorder them."""
        inputs = []

        def number(
            module: Module, args: tuple[object, ...], kwargs: dict[str, object], output: Tensor
        ) -> Tensor:
            inputs.append((args, kwargs))
            numbers = torch.arange(output.shape[:-1].numel(), dtype=torch.float32, device=output.device)
            return numbers.view(*output.shape[:-1], 1).expand(output.shape)

        with model.get_submodule(connector_of(model)).register_forward_hook(number, with_kwargs=True):
            numbered = self._whole(model, url)
        return _Encoded(numbered.rows[:, 0].long(), numbered.deepstack, inputs)


def vision_of(model: PreTrainedModel) -> VisionEncoder | None:
    return vars(model).get(_ATTRIBUTE)


def refuse_images(model: PreTrainedModel, refusal: str) -> None:
    """For a model that is given another's tokens."""

    def check(embedding: Module, inputs: tuple[Tensor, ...]) -> None:
        if (inputs[0] < 0).any():
            raise UsageError(refusal)

    vars(model).pop(_ATTRIBUTE, None)
    model.get_input_embeddings().register_forward_pre_hook(check)


def reach_of(tokens: Indices, positions: Indices) -> Indices:
    """The last position that each token of a pass attends to, where a run of patches sees all of itself."""
    joined = (tokens[:-1] < 0) & (tokens[1:] < 0) & (np.diff(positions) == 1)
    lasts = np.flatnonzero(np.append(~joined, True))
    return positions[lasts[np.searchsorted(lasts, np.arange(len(tokens)))]]


def _windows_of_blocks(model: PreTrainedModel) -> tuple[int | None, ...]:
    text = model.config.get_text_config()
    if model.config.model_type == "gemma3":
        return text.sliding_window, None
    return (text.sliding_window,) if getattr(text, "use_bidirectional_attention", None) == "vision" else ()


def _rows(features: Tensor | list[Tensor]) -> Tensor:
    return torch.cat([each.flatten(0, -2) for each in features])


def _insert(
    module: Module, args: tuple[object, ...], kwargs: dict[str, Any]
) -> tuple[tuple[object, ...], dict[str, Any]]:
    if images := kwargs.pop("etude_images", None):
        (is_patch, vectors, *deepstack), embedded = images, kwargs["inputs_embeds"]
        kwargs["inputs_embeds"] = embedded.masked_scatter(is_patch[..., None], vectors.to(embedded))
        if deepstack:
            kwargs |= {"visual_pos_masks": is_patch, "deepstack_visual_embeds": deepstack}
    return args, kwargs
