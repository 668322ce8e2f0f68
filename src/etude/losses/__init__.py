"""Losses for `Context.batches` and `Context.fit`. They use tensor methods alone, and import without torch."""

from etude.core.update import Loss, TokenBatch
from etude.losses.distillation import Distillation
from etude.losses.offline import Dpo, Imitation, Kto
from etude.losses.policy_gradient import Clipped, ClippedWeight, Likelihood, PolicyLoss, SoftGate
from etude.losses.value import BradleyTerry, CrossEntropy, Squared

__all__ = [
    "BradleyTerry",
    "Clipped",
    "ClippedWeight",
    "CrossEntropy",
    "Distillation",
    "Dpo",
    "Imitation",
    "Kto",
    "Likelihood",
    "Loss",
    "PolicyLoss",
    "SoftGate",
    "Squared",
    "TokenBatch",
]
