from dataclasses import replace
from typing import ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from etude.core.episode import Episode, groups_of
from etude.core.fields import ModelName
from etude.core.policy import ACTOR
from etude.core.update import Example, Role
from etude.credit.baselines import group_relative
from etude.losses.distillation import Distillation
from etude.methods.context import Context
from etude.methods.fields import ActorSettings, Count, DivergenceBeta, GroupSize, TasksPerStep
from etude.methods.method import Method
from etude.methods.needs import Need, several_episodes
from etude.methods.parts.policy_gradient import ClipSettings

TEACHER = "teacher"


class Distill(ClipSettings, ActorSettings, Method):
    """On-policy distillation: matches a teacher's distribution at each token that the model itself samples.

    Agarwal et al., 2023 (GKD): https://arxiv.org/abs/2306.13649. Schmitt et al., 2018 (Kickstarting):
    https://arxiv.org/abs/1803.03835

    The loss is a divergence over the teacher's `top_k` tokens and all others as one. With `top_k=0` it is the
    reverse KL, estimated on the sampled token. With `reward_weight`, GRPO's clipped objective is added, and
    with `anneal_steps` the teacher's weight falls to 0, as in Kickstarting.

    The teacher needs the model's tokenizer. A run or an adapter on the same base model shares its weights. A
    server must echo a prompt's log-probabilities at `/completions`, and scores only the sampled token.

    Departures: GKD's divergence is over the whole vocabulary, and it may mix in fixed data. Kickstarting also
    tunes the teacher's weight by population-based training.
    """

    supports_async: ClassVar[bool] = True

    teacher: ModelName = Field(description="A model, a run, an adapter or an endpoint")
    tasks_per_step: TasksPerStep = 16
    group_size: GroupSize = 1
    minibatches: Count = 8
    top_k: NonNegativeInt = Field(16, description="The teacher's likeliest tokens that are matched")
    beta: DivergenceBeta = 0.0
    reward_weight: NonNegativeFloat = Field(0.0, description="The weight of the reward's policy gradient")
    anneal_steps: Count | None = Field(None, description="Steps over which the teacher's weight falls to 0")

    def needs(self, has_data: bool) -> list[Need]:
        compares = [several_episodes(self.group_size, "reward_weight")] if self.reward_weight else []
        return [*super().needs(has_data), *compares]

    def roles(self) -> list[Role]:
        return [self.actor(), Role(TEACHER, trained=False, model=self.teacher)]

    def collect(self, ctx: Context) -> list[Episode]:
        return ctx.rollout(self.tasks_per_step, self.group_size)

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        units = [
            [Example(ctx.tokens(turn), self.reward_weight * a) for turn, a in zip(e.turns, own, strict=True)]
            for group in groups_of(episodes)
            for e, own in zip(group, group_relative(group, True), strict=True)
        ]
        taught = iter(self._taught(ctx, [example for unit in units for example in unit]))
        groups = [[[next(taught) for _ in unit]] for unit in units]
        weight = max(1 - ctx.step / self.anneal_steps, 0.0) if self.anneal_steps else 1.0
        loss = Distillation(self.beta, weight, self.clipped() if self.reward_weight else None)
        for batch in ctx.batches(groups, loss, self.minibatches, epochs=self.epochs):
            ctx.update(ACTOR, batch)

    def _taught(self, ctx: Context, examples: list[Example]) -> list[Example]:
        if not self.top_k or self.roles()[-1].is_served:
            return ctx.with_reference(examples, TEACHER)
        found = ctx.top_k(TEACHER, [example.tokens for example in examples], self.top_k)
        return [replace(example, top_k=top) for example, top in zip(examples, found, strict=True)]
