from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from etude.agents.planning import PLANNER
from etude.agents.settings import EXECUTOR
from etude.core.episode import Episode
from etude.core.fields import Helper
from etude.core.policy import EXPERT
from etude.methods.context import Context
from etude.methods.fields import Demonstrator
from etude.methods.needs import FORKS, Need
from etude.methods.parts.demonstrations import demonstrate
from etude.methods.parts.plans import with_plans
from etude.methods.parts.supervised import Supervised, imitate

_HINDSIGHT = (
    "An agent did this task. Write a short plan that its remaining actions follow. Use nothing that it "
    "saw only after the actions that are already done."
)


class PlanAndAct(Supervised):
    """Plan-and-Act: a helper describes successes as plans, which teach a planner and an executor.

    Erdogan et al., 2025: https://arxiv.org/abs/2503.09572

    The agent plays the teacher's successes again with those plans, and each speaker imitates its own turns.
    The planner is shown no later page, though the helper is only asked not to use one.

    Departures: no further plans are invented from the examples.
    """

    requirements: ClassVar[tuple[Need, ...]] = (FORKS,)
    required_config: ClassVar[Mapping[str, object]] = {"agent.name": "plan_and_act"}
    teacher_skips_agent: ClassVar[bool] = True

    teacher: Demonstrator = EXPERT
    helper: Helper = Field(description="Who writes the plans")

    def collect(self, ctx: Context) -> list[Episode]:
        shown = demonstrate(ctx, self.tasks_per_step, self.teacher, bare=True)
        return with_plans(ctx, shown, _HINDSIGHT, ctx.agent_settings["replan"], self.helper)

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        for speaker in (PLANNER, EXECUTOR):
            imitate(self, ctx, [[turn for turn in e.turns if turn.speaker == speaker] for e in episodes])
