"""Penalties that a method takes from the rewards before it assigns credit. Records keep the raw rewards."""

import math
from collections.abc import Sequence
from dataclasses import replace

from etude.core.episode import Episode, Turn


def penalise(episode: Episode, penalties: Sequence[float]) -> Episode:
    """A copy in which each turn has paid its penalty."""
    turns = tuple(replace(t, reward=t.reward - p) for t, p in zip(episode.turns, penalties, strict=True))
    return replace(episode, turns=turns, reward=episode.reward - math.fsum(penalties))


def overlong(turn: Turn, limit: int, buffer: int) -> float:
    """Rises from 0 to 1 over the last `buffer` tokens before `limit`. A choice is never too long."""
    if turn.choices or turn.reply.tokens is None:
        return 0.0
    return min(max((len(turn.reply.tokens.reply_ids) - (limit - buffer)) / buffer, 0.0), 1.0)
