"""What the training loop asks of a method, and what it offers in return."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Protocol

from etude.collect.groups import Arena
from etude.collect.play import Play
from etude.collect.resampling import Studio
from etude.collect.retelling import Scene
from etude.collect.scoring import Reader, Scorer
from etude.core.episode import Episode, Turn
from etude.core.errors import UsageError
from etude.core.policy import ACTOR, REFERENCE, Tokens
from etude.core.settings import Settings
from etude.core.task import Task
from etude.core.update import Example, Role, Update
from etude.core.value import Fit
from etude.data.lessons import Lesson

# What a method learns from. With `either`, the recipe's data if it has any. With `both`, that as well.
Source = Literal["env", "data", "either", "both"]


class Context(Arena, Studio, Reader, Protocol):
    """One step of a run.

    `state` (JSON) and `buffer` are the method's own, kept from step to step and checkpointed.
    `figures` goes into the step's metrics. `gap` is the latest mean difference between the sampler's and the
    learner's log-probabilities, and `staleness` the steps of learning that the step's episodes have missed.
    """

    state: dict[str, Any]
    buffer: list[Episode]
    figures: dict[str, float | None]
    staleness: int

    @property
    def gap(self) -> float: ...

    @property
    def reward_weights(self) -> Mapping[str, float]: ...

    @property
    def agent_settings(self) -> Mapping[str, Any]: ...

    @property
    def context_limit(self) -> int: ...

    @property
    def steps_done(self) -> int:
        """In this stage, before the present one."""

    @property
    def has_data(self) -> bool: ...

    @property
    def data(self) -> Sequence[Lesson]:
        """All the records that the method can use."""

    def lessons(self, count: int, general: bool = False) -> list[Lesson]:
        """The next records that the method can use, of the data or else of its field `general`."""

    def retell(self, episode: Episode, scenes: Sequence[Scene]) -> list[Turn]:
        """The recipe's agent's turns, had these scenes taken place at the episode's task."""

    def enact(self, plays: Sequence[Play]) -> list[Episode]:
        """Plays that have a script. They are neither judged nor counted."""

    def restart(self, role: str = ACTOR, source: str = REFERENCE) -> None:
        """Give a role another's weights, and a new optimiser."""

    def follow(self, role: str, leader: str, share: float) -> None:
        """Move the weights of `role` that share of the way to the leader's."""

    def sequels(self, episodes: Sequence[Episode]) -> list[Turn | None]:
        """The call that the agent would have made after each, where that can be told."""

    def opening(self, task: Task) -> Turn | None:
        """The agent's first call at a task. None if the task does not start."""

    def note_values(self, turns: Sequence[Turn], values: Sequence[float]) -> None:
        """To be stored with the step's episodes."""

    def latest(self, figure: str) -> float | None:
        """Its mean in the update that was just made."""

    def logprobs(self, role: str, turns: Sequence[Tokens]) -> list[list[float]]:
        """What `role` now gives each decision of each turn. The actor is whoever spoke."""


class Method(Settings):
    """A collector, a credit rule and a loss. Its fields are the recipe's `method` section.

    It `implies` settings of other sections. Those under `eval` are defaults, and the others are required
    if it `insists`.
    Its `writers` are the roles that write replies. One that `can_lag` may get episodes of older weights,
    and its `collect` does nothing but draw tasks and play them.
    """

    can_lag: ClassVar[bool] = False
    writers: ClassVar[tuple[str, ...]] = (ACTOR,)
    insists: ClassVar[bool] = True
    needs_judge: ClassVar[bool] = False
    needs_forks: ClassVar[bool] = False
    implies: ClassVar[Mapping[str, Any]] = {}

    name: str

    @property
    def source(self) -> Source:
        return "env"

    @property
    def scorer(self) -> Scorer | None:
        """The critic, if it can choose among episodes or actions at inference."""
        return None

    def helpers(self, has_data: bool) -> list[str]:
        """The other models that it uses: those in its fields `teacher`, `helper` and `proposer`."""
        fields = ["teacher"] * (self.source == "env" or not has_data) + ["helper", "proposer"]
        return [name for field in fields if (name := getattr(self, field, None))]

    def usable(self, lessons: Sequence[Lesson]) -> list[Lesson]:
        """The records that it can learn from, if its source is data."""
        return list(lessons)

    def roles(self) -> list[Role]:
        raise NotImplementedError

    def collect(self, context: Context) -> list[Episode]:
        """Everything played for this step. All of it is recorded and counted."""
        raise NotImplementedError

    def updates(self, episodes: list[Episode], context: Context) -> Iterator[Update | Fit]:
        """Any number of updates. Each is applied before the next is asked for, so one may play first."""
        raise NotImplementedError


def with_logprobs(batch: list[Example], role: str, field: str, context: Context) -> list[Example]:
    logprobs = context.logprobs(role, [example.tokens for example in batch])
    return [replace(e, **{field: values}) for e, values in zip(batch, logprobs, strict=True)]  # type: ignore[arg-type]


def check_pairing(methods: Sequence[Method], has_env: bool, has_data: bool, has_judge: bool) -> None:
    for method in methods:
        if method.source == "data" and not has_data:
            raise UsageError(f"{method.name} learns from a file. Name one with data=FILE.")
        if method.source in ("env", "both") and not has_env:
            raise UsageError(
                f"{method.name} plays episodes, so it needs an environment. Name one with env=NAME."
            )
        if method.needs_judge and not has_judge:
            raise UsageError(f"{method.name} learns from a judge's verdicts. Name one with judge=MODEL.")
    heads = {(role.name, role.head): method.name for method in methods for role in method.roles()}
    for (name, head), method_name in heads.items():
        if other := next((m for (n, h), m in heads.items() if n == name and h != head), None):
            raise UsageError(
                f"The stages {method_name} and {other} share a critic, so its settings must agree."
            )
    if has_data and all(method.source == "env" for method in methods):
        raise UsageError(f"{methods[-1].name} does not read data. To imitate it first, set stages=sft.")
