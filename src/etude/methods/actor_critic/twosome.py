from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field, PositiveFloat

from etude.core.episode import Episode
from etude.core.policy import ACTOR
from etude.core.update import Role
from etude.methods.context import Context
from etude.methods.fields import Bootstrap, Count, Entropy, Gamma, Share
from etude.methods.needs import CHOICES, Need
from etude.methods.parts.actor_critic import GaeSettings, Ratio, gae_advantages
from etude.methods.parts.policy_gradient import (
    ClipSettings,
    PolicyGradient,
    comparable_groups,
    policy_batches,
    policy_examples,
)


class Twosome(GaeSettings, ClipSettings, PolicyGradient):
    """TWOSOME: GLAM with each action's score divided by its words, and a critic on the frozen model.

    Tan et al., 2024: https://arxiv.org/abs/2401.14151

    It sets `model.choices=per_word`. A step's minibatches stop once one finds the policy over `max_kl` from
    the one that sampled.

    Departures: the minibatch that passes `max_kl` is still applied. Choices keep the environment's wording.
    """

    requirements: ClassVar[tuple[Need, ...]] = (CHOICES,)
    required_config: ClassVar[Mapping[str, object]] = {"model.choices": "per_word"}

    gamma: Gamma = 0.99
    lam: Share = 0.95
    bootstrap: Bootstrap = True
    minibatches: Count = 4
    entropy: Entropy = 0.01
    ratio: Ratio = "token"
    max_kl: PositiveFloat = Field(
        0.02, description="A step's updates stop this far from the policy that sampled"
    )

    def roles(self) -> list[Role]:
        return [*super().roles(), *self.value_roles()]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = comparable_groups(ctx, episodes, least=1)
        advantages = gae_advantages(self, ctx, groups, self.gae(), self.reward_kl, per_token=False)
        examples = policy_examples(self, ctx, groups, advantages)
        for batch in policy_batches(self, ctx, examples, self.clipped(self.ratio)):
            if ctx.update(ACTOR, batch).get("kl_old", 0.0) > self.max_kl:
                break
