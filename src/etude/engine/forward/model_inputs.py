"""The ids and positions of a pass as a model's arguments. Only a vision-language model needs more."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedModel

from etude.engine.device.transfer import to_device
from etude.engine.forward.packing import Ids, Indices
from etude.engine.kernels.attention.layout import Layout
from etude.engine.model.vision import reach_of, vision_of


def tree_inputs(model: PreTrainedModel, tokens: Indices, layout: Layout) -> dict[str, object]:
    """For one row that holds a tree. It tells `layout` of the tokens that attend to later ones."""
    inputs: dict[str, object] = {"position_ids": layout.positions[None]}
    if not (vision := vision_of(model)):
        return inputs | {"input_ids": to_device(tokens, layout.positions.device)[None]}
    if vision.attends_both_ways and tokens.min() < 0:
        layout.reach = dict.fromkeys(vision.attends_both_ways, reach_of(tokens, layout.spans.positions))
    if vision.has_grid_positions(model) and layout.ids is not None:
        ids = layout.ids
        own = [vision.grid_positions(model, ids[span.path])[:, span.start :] for span in layout.spans]
        inputs["position_ids"] = to_device(np.concatenate(own, axis=1), model.device)[:, None]
    return inputs | vision.inputs(model, tokens[None])


def row_inputs(model: PreTrainedModel, rows: Sequence[Ids], new: int) -> dict[str, object]:
    """For Transformers' own attention, on the last `new` tokens of each row."""
    tokens = np.array([row[-new:] for row in rows], np.int64)
    if not (vision := vision_of(model)):
        return {"input_ids": to_device(tokens, model.device)}
    inputs = vision.inputs(model, tokens) | vision.stock_masks(model, tokens)
    if vision.has_grid_positions(model):
        own = [vision.grid_positions(model, np.array(row, np.int64))[:, -new:] for row in rows]
        inputs["position_ids"] = to_device(np.stack(own, axis=1), model.device)
    return inputs
