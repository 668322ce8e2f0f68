from collections.abc import Mapping
from typing import ClassVar

from etude.collect.scoring import Scorer
from etude.core.episode import Episode
from etude.core.policy import ACTOR, EXPERT
from etude.core.update import Role
from etude.core.value import Target
from etude.credit.accuracy import accuracy
from etude.losses.value import Squared
from etude.methods.context import Context
from etude.methods.fields import Demonstrator, Rollouts, TasksPerStep
from etude.methods.method import Method
from etude.methods.needs import FORKS, Need
from etude.methods.parts.critics import CriticSettings
from etude.methods.parts.demonstrations import branch_off, branches_of, monte_carlo

STEPS = Scorer("step_reward")


class StepModel(CriticSettings, Method):
    """A scorer of single actions, labelled by playing on from forks. It picks the best of several actions.

    Process-reward guidance, Hu et al., 2025: https://arxiv.org/abs/2504.16073

    The teacher's actions are worth its episode's reward. Any other is worth the mean reward of the model's
    rollouts from there. The actor is left as it is.

    Departures: the labels are Monte Carlo values and not a model's verdicts, and there is no summary,
    reflection or retry.
    """

    requirements: ClassVar[tuple[Need, ...]] = (FORKS,)
    config_defaults: ClassVar[Mapping[str, object]] = {"eval.candidates": 3}

    tasks_per_step: TasksPerStep = 8
    teacher: Demonstrator = EXPERT
    rollouts: Rollouts = 4

    @property
    def scorer(self) -> Scorer:
        return STEPS

    def roles(self) -> list[Role]:
        return [Role(ACTOR), *self.critic_named(STEPS.role, ("q",)).roles()]

    def collect(self, ctx: Context) -> list[Episode]:
        return branch_off(ctx, self.tasks_per_step, self.teacher)

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        labelled = [(turn, e.reward) for e in episodes if not e.branch for turn in e.turns]
        others = [
            own
            for own, shown in branches_of(episodes)
            if own.turns[own.shared_turns].reply.written != shown.turns[own.shared_turns].reply.written
        ]
        values = monte_carlo(ctx, [(own, own.shared_turns + 1) for own in others], self.rollouts, ACTOR)
        labelled += [
            (e.turns[e.shared_turns], v) for e, v in zip(others, values, strict=True) if v is not None
        ]
        predicted = STEPS.of_actions([turn for turn, _ in labelled], ctx)
        ctx.metrics.update(accuracy("q", predicted, [value for _, value in labelled]))
        units = [[Target(STEPS.query(turn, ctx), value)] for turn, value in labelled]
        self.critic_named(STEPS.role, ("q",)).train(ctx, units, Squared())
