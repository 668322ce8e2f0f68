"""What the training loop asks of a method, and what it offers in return."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from etude.collect.groups import Arena
from etude.core.episode import Episode
from etude.core.policy import Tokens
from etude.core.settings import Settings
from etude.core.update import Role, Update


class Context(Arena, Protocol):
    """One step of a run.

    `state` is the method's own JSON data, kept from step to step and checkpointed. `figures` goes into
    the step's metrics. `gap` is the latest mean difference between the sampler's and the learner's
    log-probabilities.
    """

    state: dict[str, Any]
    figures: dict[str, float]

    @property
    def gap(self) -> float: ...

    @property
    def max_tokens(self) -> int:
        """The agent's cap on a free reply."""

    def logprobs(self, role: str, turns: Sequence[Tokens]) -> list[list[float]]:
        """What `role` now gives each decision of each turn."""


class Method(Settings):
    """A collector, a credit rule and a loss. Its fields are the recipe's `method` section."""

    name: str

    def roles(self) -> list[Role]:
        raise NotImplementedError

    def collect(self, context: Context) -> list[Episode]:
        """Everything played for this step. All of it is recorded and counted."""
        raise NotImplementedError

    def updates(self, episodes: list[Episode], context: Context) -> Iterator[Update]:
        """Any number of updates. Each is applied before the next is asked for, so one may play first."""
        raise NotImplementedError
