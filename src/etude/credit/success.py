"""Credit from a critic's chance of final success. `chances` has that chance before each turn."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T", bound=Hashable)


def _steps(chances: Sequence[float], won: float, gamma: float) -> list[tuple[float, float]]:
    """For each turn `r + V(s') - V(s)`, and the discounted outcome. Only the last turn is paid."""
    after = [*chances[1:], won]
    return [(after[t] - chances[t], gamma ** (len(chances) - 1 - t) * won) for t in range(len(chances))]


def doubly_robust(chances: Sequence[float], won: float, gamma: float) -> list[float]:
    """DigiRL's, as released: late turns trust the outcome, and early ones the critic."""
    return [rise + outcome for rise, outcome in _steps(chances, won, gamma)]


def blended(chances: Sequence[float], won: float, gamma: float, lam: float) -> list[float]:
    """WebRL's: `lam` of the one-step advantage, and the rest against the final reward."""
    steps = zip(_steps(chances, won, gamma), chances, strict=True)
    return [lam * rise + (1 - lam) * (outcome - chance) for (rise, outcome), chance in steps]


def surprising(wins: Sequence[bool], expected: Sequence[float], percentile: float) -> list[int]:
    """The successes that beat expectation by as much as that percentile of all episodes."""
    gains = [won - chance for won, chance in zip(wins, expected, strict=True)]
    bar = np.percentile(gains, percentile) if gains else 0.0
    return [n for n, gain in enumerate(gains) if wins[n] and gain >= bar - 1e-9]


def visit_means(episodes: Iterable[tuple[Sequence[T], bool]], gamma: float) -> dict[T, float]:
    """AgentPRM's targets: for each step, the mean over its visits of a discounted +1 or -1, put on [0, 1]."""
    visits = defaultdict(list)
    for steps, won in episodes:
        for left, step in enumerate(reversed(steps)):
            visits[step].append((1 + gamma**left * (1 if won else -1)) / 2)
    return {step: sum(values) / len(values) for step, values in visits.items()}
