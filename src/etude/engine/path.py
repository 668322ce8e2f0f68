"""What the sampler and the learner need from a way of running the model."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor

from etude.engine.tree import Ids


class Path(Protocol):
    """A state is a row from which `logits` gives the next token's scores.

    `capacity` is how many distinct tokens of running replies it can hold at once. `computed` counts the
    tokens that it has pushed through the model.
    """

    name: str
    capacity: int
    computed: int

    def packs(self, sequences: Sequence[Ids]) -> list[list[int]]:
        """Indices of the sequences, in batches that fit the token budget."""

    def states(self, model: Any, sequences: Sequence[Ids], positions: Sequence[Sequence[int]]) -> Tensor:
        """For one pack, the states at each sequence's `positions`, in order, with gradients."""

    def extend(self, model: Any, contexts: Sequence[Ids], weights: Hashable, growing: bool) -> Tensor:
        """The state after each context, for sampling.

        `weights` names the role and version. `growing` says that the next call will add a token to these.
        """

    def logits(self, model: Any, states: Tensor, columns: Tensor | None) -> Tensor:
        """fp32 logits of the token ids in `columns`, or of the whole vocabulary."""

    def forget(self) -> None:
        """Drop everything that is cached."""
