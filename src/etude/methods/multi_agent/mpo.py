import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field, NonNegativeInt

from etude.agents.planning import PLANNER
from etude.agents.settings import EXECUTOR
from etude.collect.request import fork
from etude.core.episode import Episode, all_equal, groups_of, learnable
from etude.core.fields import Helper, Teacher
from etude.core.policy import EXPERT
from etude.credit.pairs import Pair
from etude.losses.offline import Dpo
from etude.methods.context import Context
from etude.methods.fields import LabelSmoothing, Rollouts, Several, TasksPerStep
from etude.methods.needs import FORKS, Need
from etude.methods.parts.demonstrations import demonstrate
from etude.methods.parts.plans import with_plans
from etude.methods.parts.preference import Preference, Reference, prefer
from etude.methods.parts.supervised import imitate

_ABSTRACT = "An agent did this task. Write a short, general plan for such tasks, with no detail of this one."


class Mpo(Preference):
    """MPO: DPO on a planner's plans, each valued by what a frozen executor achieves with it.

    Xiong et al., 2025: https://arxiv.org/abs/2503.02682

    Each of a task's `plans` is played `rollouts` times, and the best is set against the worst.
    """

    requirements: ClassVar[tuple[Need, ...]] = (FORKS,)
    required_config: ClassVar[Mapping[str, object]] = {
        "agent.name": "plan_and_act",
        "agent.speakers": {PLANNER: "own", EXECUTOR: "frozen"},
    }
    teacher_skips_agent: ClassVar[bool] = True

    tasks_per_step: TasksPerStep = 8
    reference: Reference = "moving"
    label_smoothing: LabelSmoothing = 0.0
    plans: Several = Field(5, description="Plans for each task")
    rollouts: Rollouts = 5
    helper: Helper | None = Field(None, description="Who writes abstract plans for the warm-up")
    teacher: Teacher | None = Field(
        None, description="Who demonstrates for the warm-up. By default the expert"
    )
    warmup: NonNegativeInt = Field(2, description="With a helper, the first steps imitate its plans")

    def helpers(self, has_data: bool) -> list[str]:
        return [self.helper, self.teacher or EXPERT] if self.helper and self.warmup else []

    def collect(self, ctx: Context) -> list[Episode]:
        if self.helper and ctx.step < self.warmup:
            shown = demonstrate(ctx, self.tasks_per_step, self.teacher or EXPERT, bare=True)
            return with_plans(ctx, shown, _ABSTRACT, False, self.helper)
        firsts = ctx.rollout(self.tasks_per_step, self.plans)
        return [
            *firsts,
            *ctx.play([fork(e, 1, n) for e in firsts if len(e.turns) > 1 for n in range(1, self.rollouts)]),
        ]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        if self.helper and ctx.step < self.warmup:
            imitate(self, ctx, [episode.turns[:1] for episode in episodes])
            return
        pairs = []
        for group in groups_of(learnable(episodes)):
            by_plan = defaultdict(list)
            for episode in group:
                by_plan[episode.turns[0].reply.text].append(episode)
            plans = [own[0].turns[:1] for own in by_plan.values()]
            values = [statistics.fmean(episode.reward for episode in own) for own in by_plan.values()]
            if not all_equal(values):
                pairs.append(Pair(plans[values.index(max(values))], plans[values.index(min(values))]))
        prefer(self, ctx, pairs, Dpo(self.beta, self.label_smoothing))
