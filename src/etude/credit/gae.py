"""Generalised advantage estimation. Only the policy's decisions are steps: observations do not appear."""

import math
import statistics
from collections.abc import Sequence

from etude.core.episode import all_equal

# For each turn, a number for each of its steps: its decisions, or the turn itself.
ByTurn = list[list[float]]


def gae(rewards: ByTurn, values: ByTurn, last: float, within: float, between: float, lam: float) -> ByTurn:
    """The discount is `within` inside a turn and `between` at its end. `last` is the value after it all."""
    advantages: ByTurn = []
    onward, trace = last, 0.0
    for paid, valued in zip(rewards[::-1], values[::-1], strict=True):
        backwards: list[float] = []
        for reward, value in zip(paid[::-1], valued[::-1], strict=True):
            gamma = within if backwards else between
            trace = reward + gamma * onward - value + gamma * lam * trace
            backwards.append(trace)
            onward = value
        advantages.append(backwards[::-1])
    return advantages[::-1]


def two_level(
    rewards: ByTurn, values: ByTurn, last: float, within: float, between: float, lam: float
) -> ByTurn:
    """RAGEN's: GAE over the turns' last tokens gives each turn a return, which its own tokens then share."""
    outer = gae([turn[-1:] for turn in rewards], [turn[-1:] for turn in values], last, 1.0, between, lam)
    return [
        gae([[*paid[:-1], advantage + valued[-1]]], [valued], 0.0, within, 0.0, lam)[0]
        for paid, valued, (advantage,) in zip(rewards, values, outer, strict=True)
    ]


def whitened(turns: Sequence[Sequence[float]]) -> ByTurn:
    """Z-scores over all the steps."""
    flat = [value for turn in turns for value in turn]
    if all_equal(flat):
        return [[0.0] * len(turn) for turn in turns]
    mean = statistics.fmean(flat)
    spread = math.sqrt(math.fsum((value - mean) ** 2 for value in flat) / (len(flat) - 1) + 1e-8)
    return [[(value - mean) / spread for value in turn] for turn in turns]
