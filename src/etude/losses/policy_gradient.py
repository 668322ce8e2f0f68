"""Objectives that give a loss for each token, and the loss that adds KL and exploration to one of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from etude.core.update import Example, Loss, TokenBatch, Unit, kl_estimate
from etude.losses.units import means
from etude.utils.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

# Log-ratios are bounded before they are exponentiated, so that one stray token cannot overflow.
MAX_LOG_RATIO = 20.0


class Objective(Protocol):
    @property
    def unit(self) -> Unit: ...

    @property
    def clip_range(self) -> float | None:
        """The narrower side of the clip, if there is one."""

    def acts_on(self, example: Example) -> bool: ...

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]: ...


class Likelihood:
    """REINFORCE: minus the advantage times the log-probability."""

    unit: Unit = "token"
    clip_range = None

    def acts_on(self, example: Example) -> bool:
        return any(example.advantages)

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return -batch.advantage * batch.logprob, {}


@dataclass(frozen=True)
class Clipped:
    """PPO's clipped ratio. A unit of several tokens has one ratio, the geometric mean of theirs.

    `dual` also caps the loss at that many times a negative advantage's size.
    """

    low: float
    high: float
    dual: float | None = None
    unit: Unit = "token"

    @property
    def clip_range(self) -> float:
        return min(self.low, self.high)

    def acts_on(self, example: Example) -> bool:
        return any(example.advantages)

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        log_ratio = batch.logprob - batch.old_logprob
        if self.unit != "token":
            log_ratio = unit_mean(log_ratio, batch.unit)
        ratio = _ratio(log_ratio)
        plain = -batch.advantage * ratio
        clipped = -batch.advantage * ratio.clamp(1 - self.low, 1 + self.high)
        loss = clipped.where(clipped > plain, plain)
        if self.dual:
            loss = loss.minimum(-batch.advantage * self.dual).where(batch.advantage < 0, loss)
        return loss, {"clip_share": clipped > plain}


@dataclass(frozen=True)
class ClippedWeight:
    """CISPO's: REINFORCE, weighed by the ratio up to `1 + high`, through which no gradient flows."""

    high: float
    unit: Unit = "token"
    clip_range = None

    def acts_on(self, example: Example) -> bool:
        return any(example.advantages)

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        ratio = _ratio(batch.logprob.detach() - batch.old_logprob)
        loss = -ratio.clamp(max=1 + self.high) * batch.advantage * batch.logprob
        return loss, {"clip_share": ratio > 1 + self.high}


@dataclass(frozen=True)
class SoftGate:
    """SAPO's: a sigmoid of the ratio with a slope of 1 at 1, and a temperature for each sign of advantage."""

    positive: float
    negative: float
    unit: Unit = "token"
    clip_range = None

    def acts_on(self, example: Example) -> bool:
        return any(example.advantages)

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        tau = batch.advantage.new_full((), self.positive).where(batch.advantage > 0, self.negative)
        gate = (tau * (_ratio(batch.logprob - batch.old_logprob) - 1)).sigmoid() * 4 / tau
        return -batch.advantage * gate, {}


@dataclass(frozen=True)
class UserObjective:
    """The user's function from a batch to a loss for each token. It sees whole episodes, and all of them."""

    function: Callable[[TokenBatch], Tensor]
    unit: Unit = "episode"
    clip_range = None

    def acts_on(self, example: Example) -> bool:
        return True

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        loss = self.function(batch)
        if getattr(loss, "shape", None) != batch.logprob.shape:
            raise RunError("method.loss must return a tensor with one value for each token.")
        return loss, {}


class PolicyLoss(Loss):
    """An objective, plus `kl` times k3 to the reference, and each example's terms of exploration.

    Where the old policy is not the one that sampled, each token's objective is weighed by their ratio, up
    to `max_importance`.
    """

    def __init__(self, objective: Objective, kl: float = 0.0, max_importance: float = 2.0) -> None:
        self.objective, self.kl, self.max_importance = objective, kl, max_importance
        self.unit, self.clip_range, self.uses_reference = objective.unit, objective.clip_range, bool(kl)

    def acts_on(self, example: Example) -> bool:
        explores = example.entropy_bonus or example.first_token_penalty or example.barrier
        return bool(self.kl or explores or self.objective.acts_on(example))

    def __call__(self, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = self.objective(batch)
        if batch.sampled_logprob is not None:
            drift = batch.old_logprob - batch.sampled_logprob
            loss = loss * drift.exp().clamp(max=self.max_importance)
            metrics |= {"drift": drift.abs(), "capped_share": drift.exp() > self.max_importance}
        loss = loss - batch.entropy_bonus * batch.entropy - batch.barrier * batch.uniform_logprob
        # Unlikelihood. Unlike entropy's, its gradient in the logits does not vanish as p nears 1.
        loss = loss - batch.first_token_penalty * batch.complement_logprob
        metrics["kl_old"] = k3(batch.old_logprob, batch.logprob.detach())
        if self.kl:
            assert batch.reference_logprob is not None
            metrics["kl"] = k3(batch.logprob, batch.reference_logprob)
            loss = loss + self.kl * metrics["kl"]
        return (batch.weight * loss).sum(), metrics


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def k3(logprob: Tensor, other: Tensor) -> Tensor:
    """A non-negative estimate of the KL divergence from the policy that sampled to the other one."""
    return kl_estimate((other - logprob).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO))


def unit_mean(values: Tensor, unit: Tensor) -> Tensor:
    """At each token, the mean over its unit."""
    return means(values, unit).index_select(0, unit)
