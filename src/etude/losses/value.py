"""Losses of critics and reward models. Each is a sum over twins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from etude.core.value import ValueBatch
from etude.losses.offline import softplus
from etude.losses.units import means, sums

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Squared:
    """With `clip`, PPO's: the worse of the value's error and that of a value held near its old one.

    With `expectile`, IQL's: V pays that share of its error where it is too low, and the rest where too high.
    """

    clip: float | None = None
    expectile: float | None = None
    by_unit = False

    def __call__(self, batch: ValueBatch) -> tuple[Tensor, dict[str, Tensor]]:
        shortfall = batch.target - batch.value
        loss = shortfall**2
        if self.clip:
            held = (batch.target - batch.old - (batch.value - batch.old).clamp(-self.clip, self.clip)) ** 2
            loss = held.where(held > loss + 1e-9, loss)
        if self.expectile:
            loss = loss.where(batch.is_q, loss * (self.expectile - (shortfall <= 0).to(loss.dtype)).abs())
        return (batch.weight * loss).sum(), {"value_error": shortfall**2}


class CrossEntropy:
    """The value is a logit, and the target a probability."""

    by_unit = False

    def __call__(self, batch: ValueBatch) -> tuple[Tensor, dict[str, Tensor]]:
        loss = softplus(batch.value) - batch.target * batch.value
        return (batch.weight * loss).sum(), {"value_error": (batch.value.sigmoid() - batch.target) ** 2}


class BradleyTerry:
    """A unit is a pair. A target is its value's coefficient in the winner's margin over the loser."""

    by_unit = True

    def __call__(self, batch: ValueBatch) -> tuple[Tensor, dict[str, Tensor]]:
        margin = sums(batch.target * batch.value, batch.unit)
        return (means(batch.weight, batch.unit) * softplus(-margin)).sum(), {"ranked_share": margin > 0}


class SumsToTarget:
    """A unit is an episode, and only the sum of its values is held to the target."""

    by_unit = True

    def __call__(self, batch: ValueBatch) -> tuple[Tensor, dict[str, Tensor]]:
        error = (sums(batch.value, batch.unit) - means(batch.target, batch.unit)) ** 2
        return (means(batch.weight, batch.unit) * error).sum(), {"progress_error": error}
