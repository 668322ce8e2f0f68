"""How well a model predicts records that it was not trained on: its loss, and its preference accuracy."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from etude.core.episode import Episode, Turn
from etude.core.policy import ACTOR, REFERENCE, Tokens
from etude.data.chats.records import Record

Logprobs = Callable[[str, Sequence[Tokens]], list[list[float]]]


@dataclass(frozen=True)
class RecordScores:
    """`loss` is in nats a decision, over the replies that are neither rejected nor labelled bad.

    `accuracy` is the share of pairs whose chosen side gained more over the reference, as DPO counts it.
    Without a reference, it is of those whose chosen side has the lower loss. A tie counts half.
    """

    records: int
    loss: float | None
    accuracy: float | None


def score_records(
    records: Sequence[Record], tokens: Callable[[Turn], Tokens], logprobs: Logprobs, has_reference: bool
) -> RecordScores:
    def by_episode(role: str, episodes: Sequence[Episode]) -> list[list[float]]:
        turns = iter(logprobs(role, [tokens(turn) for episode in episodes for turn in episode.turns]))
        return [
            [value for turn in islice(turns, len(episode.turns)) for value in turn] for episode in episodes
        ]

    pairs = [(record.episode, record.rejected) for record in records if record.rejected]
    sides = [side for pair in pairs for side in pair]
    single = [record.episode for record in records if not record.rejected and record.label is not False]
    found = by_episode(ACTOR, [*sides, *single])
    good = [value for episode in (*found[: len(sides) : 2], *found[len(sides) :]) for value in episode]
    if has_reference:
        scores = [
            sum(own) - sum(theirs) for own, theirs in zip(found, by_episode(REFERENCE, sides), strict=False)
        ]
    else:
        scores = [statistics.fmean(own or [0.0]) for own in found[: len(sides)]]
    wins = [0.5 if a == b else float(a > b) for a, b in zip(scores[::2], scores[1::2], strict=True)]
    return RecordScores(
        len(records), -statistics.fmean(good) if good else None, statistics.fmean(wins) if wins else None
    )
