"""What the sampler and the learner need from a way of running the model."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedModel

from etude.engine.forward.packing import Ids
from etude.engine.forward.replay_log import ReplayLog
from etude.engine.forward.sequence import MAX_RUNNING, RunningSequence
from etude.engine.logprobs.chunked import Columns

# Each micro-batch, or pack, as the indices of its members and its outputs. Run a pack's backward pass before
# asking for the next. The gradient is whole when the iterator ends.
Packs = Iterator[tuple[list[int], Tensor]]
# Some positions in each of several sequences.
Positions = Sequence[Sequence[int]]


class ModelRunner(Protocol):
    """A state is a row from which `logits` gives the next token's scores.

    `pack_tokens` is the token budget of a pass, and may be changed between calls. `capacity` is how many
    distinct tokens of running replies it can hold at once, and `max_running` how many replies.
    """

    name: str
    pack_tokens: int

    @property
    def capacity(self) -> int: ...

    @property
    def max_running(self) -> int:
        return MAX_RUNNING

    @property
    def computed(self) -> int:
        """How many tokens it has pushed through the model's last layer."""

    def packs(self, sequences: Sequence[Ids]) -> list[list[int]]:
        """Indices of the sequences, in batches that fit the token budget."""

    def states(self, model: PreTrainedModel, sequences: Sequence[Ids], positions: Positions) -> Packs:
        """Each of the `packs`, with the states at its sequences' `positions`, in order."""

    def hidden(self, model: PreTrainedModel, sequences: Sequence[Ids], positions: Positions) -> Packs:
        """As `states`, but with what the output head would read."""

    def extend(
        self, model: PreTrainedModel, sequences: Sequence[RunningSequence], weights: Hashable, growing: bool
    ) -> Tensor:
        """The state after each sequence, for sampling. One that is left out of a call has ended.

        `weights` names the role and version. `growing` says that the next call will add free text to these.
        """

    def logits(self, model: PreTrainedModel, states: Tensor, columns: Columns) -> Tensor:
        """fp32 logits of the token ids in `columns`, or of the whole vocabulary."""

    def replay_log(self) -> ReplayLog:
        """The part of the cache that is worth keeping for later steps."""
        return []

    def restore(self, model: PreTrainedModel, replay_log: ReplayLog) -> None:
        """Leave in the cache exactly what `replay_log` describes, computing it only if it is not there."""
        self.forget()

    def forget(self) -> None:
        """Drop everything that is cached."""
        return
