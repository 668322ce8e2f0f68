"""What a run keeps from step to step, and what a stage works with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etude.collect.runner import Runner
from etude.config.recipe import Recipe
from etude.core.hints import Hints
from etude.core.policy import Sampler
from etude.core.update import Role
from etude.data.chats.records import Record
from etude.data.tasks.sources import EpochSampler, Tasks
from etude.distributed.rollout_client import RolloutClient
from etude.engine.settings import OptimSettings
from etude.training.curriculum import Counts


@dataclass(frozen=True)
class TrainerState:
    """With the weights, the optimiser and the buffer, this is a run's whole state between two steps.

    `trained` names the roles that have had an update of their own. `curriculum` has the outcomes of the tasks
    that may be drawn again. `hints` are saved apart, since an evaluation needs them too.
    """

    step: int = 0
    tasks_drawn: int = 0
    records_drawn: Sequence[int] = (0, 0)
    gap: float | None = None
    versions: dict[str, int] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)
    trained: Sequence[str] = ()
    curriculum: Counts = field(default_factory=dict)
    hints: Hints = field(default_factory=Hints)


@dataclass(frozen=True)
class StageResources:
    """What a stage works with. `extra_records` are those of the method's own file."""

    recipe: Recipe
    tasks: Tasks
    runner: Runner
    helpers: Mapping[str, Sampler | None]
    client: RolloutClient
    records: EpochSampler[Record] | None
    extra_records: EpochSampler[Record] | None
    first_step: int
    optim: OptimSettings
    roles: Mapping[str, Role]
