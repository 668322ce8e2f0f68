"""The formulas of the methods for several agents."""

import statistics
from collections.abc import Sequence
from typing import Literal


def against_earlier(
    score: float, earlier: Sequence[float], alpha: float, kind: Literal["margin", "quality"]
) -> float:
    """MARTI's shaping. `earlier` are raw scores."""
    if not earlier:
        return score
    q = statistics.fmean(earlier)
    return score + alpha * (score - q if kind == "margin" else q * score - (1 - q) * (1 - score))


def optima_reward(
    task: float, tokens: int, most: float, losses: Sequence[float], brevity: float = 0.6
) -> float:
    """`losses` has each message's mean token loss. Below 1, the last term would outweigh the task."""
    return task - brevity * tokens / (most or 1) + 1 / max([*losses, 1.0])


def with_influence(values: Sequence[float], validation: Sequence[float], gamma: float) -> list[float]:
    """DITS's score for each pair."""
    low, span = min(validation), max(validation) - min(validation)
    return [((v - low) / span if span else 0.0) + gamma * q for q, v in zip(values, validation, strict=True)]


def joined(weights: Sequence[float], alpha: float) -> list[float]:
    """M3HF's weights with a new reward function last, before which the older ones fade."""
    count = len(weights) + 1
    return _normalised([weight * alpha ** (count - n) for n, weight in enumerate([*weights, 1 / count], 1)])


def judged(weights: Sequence[float], rose: bool, beta: float) -> list[float]:
    """Once it is known whether the original return rose under the newest."""
    return _normalised([*weights[:-1], max(weights[-1] + (beta if rose else -beta), 0.0)])


def _normalised(weights: Sequence[float]) -> list[float]:
    return [weight / sum(weights) for weight in weights]
