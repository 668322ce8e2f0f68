"""Whether a critic works: its predictions against what then happened, on turns that it has not yet fitted."""

from collections.abc import Sequence

import numpy as np

from etude.core.episode import all_equal


def accuracy(name: str, predicted: Sequence[float], realised: Sequence[float]) -> dict[str, float | None]:
    """`name` is `v` or `q`."""
    if not realised:
        return {}
    guess, truth = np.array(predicted), np.array(realised)
    varies = not all_equal(realised)
    correlated = varies and not all_equal(predicted)
    return {
        "explained_variance": float(1 - (truth - guess).var() / truth.var()) if varies else None,
        "return_mean": float(truth.mean()),
        f"{name}_mean": float(guess.mean()),
        f"{name}_return_correlation": float(np.corrcoef(guess, truth)[0, 1]) if correlated else None,
    }
