"""How token losses add up to an update's loss. A sequence is an episode's sampled tokens, over all turns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from etude.core.update import Example

Aggregation = Literal["token-mean", "episode-mean", "episode-sum"]


def weigh(examples: Sequence[Example], aggregation: Aggregation, constant: float = 1.0) -> list[Example]:
    """Give each example the weight of its tokens, over `constant`.

    `token-mean` averages over all tokens. The others average over episodes, of the mean or the sum within
    each. Turns that the learner will skip are counted, and so must be present.
    """
    lengths: Counter[int] = Counter()
    for example in examples:
        lengths[example.episode] += len(example.tokens.decisions)
    lengths = +lengths
    total = lengths.total()

    def denominator(episode: int) -> int:
        if aggregation == "token-mean":
            return total
        return len(lengths) * (lengths[episode] if aggregation == "episode-mean" else 1)

    return [
        replace(e, weight=1 / (constant * denominator(e.episode))) for e in examples if e.tokens.decisions
    ]
