"""How trainers mark a turn that is only context."""

from collections.abc import Sequence
from typing import Any

from etude.data.chats.transcript import RecordedMessage, Unreadable, objects_in
from etude.data.formats.common import Reading, flag

_TRAINS = ("weight", "loss", "train", "training", "trainable", "loss_weight", "loss_scale")
_TRAINS_IF_ONE = ("loss_mask", "step_loss_mask")
# Axolotl's flags for stretches of a text.
_DETAILS = ("train_detail", "training_detail")
FLAGS = frozenset({*_TRAINS, *_TRAINS_IF_ONE, *_DETAILS, "masked"})


def is_trained(key: str, value: object, reading: Reading) -> bool:
    """A weight that is neither 0 nor 1 cannot be trained as it says, so it is left over."""
    if key in _DETAILS:
        return all_trained(
            key, [flag(each.get("train", True), key) for each in objects_in(value, key)], reading
        )
    try:
        return flag(value, key) != (key == "masked")
    except Unreadable:
        reading.keys.append((key, [value]))
        return True


def all_trained(key: str, parts: list[bool], reading: Reading) -> bool:
    """A turn is trained whole or not at all, so flags that differ within one are left over."""
    if any(parts) and not all(parts):
        reading.keys.append((key, parts))
    return all(parts)


def apply_masks(masks: Sequence[tuple[RecordedMessage, Any]], reading: Reading) -> None:
    """Some files mask what is trained and others what is not. The marks of other speakers may tell which."""
    own = [(message, mask) for message, mask in masks if message.role == "assistant"]
    others = [mask for message, mask in masks if message.role != "assistant"]
    if all(mask is True for mask in others) and all(isinstance(mask, bool) for _, mask in own):
        for message, mask in own:
            message.trained &= not mask
    elif not others or any(mask != own[0][1] for _, mask in own):
        reading.keys.append(("mask", [mask for _, mask in own]))
