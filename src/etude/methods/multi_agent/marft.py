from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field, NonNegativeInt

from etude.core.episode import Episode
from etude.core.policy import ACTOR, FROZEN
from etude.core.update import Batch, Role
from etude.methods.context import Context
from etude.methods.fields import Gamma, Share
from etude.methods.needs import SPEAKERS, Need
from etude.methods.parts.actor_critic import GaeSettings, Ratio, gae_advantages
from etude.methods.parts.policy_gradient import (
    ClipSettings,
    PolicyGradient,
    comparable_groups,
    policy_batches,
    policy_examples,
)


class Marft(GaeSettings, ClipSettings, PolicyGradient):
    """MARFT: agents that speak in turn are one decision process, with a central critic and GAE along it.

    Liao et al., 2025: https://arxiv.org/abs/2504.16129

    Each reply is one action with one ratio. For the token-level variant, use `method=poad agent=chain`.
    """

    requirements: ClassVar[tuple[Need, ...]] = (SPEAKERS,)
    config_defaults: ClassVar[Mapping[str, object]] = {"agent.name": "chain"}

    gamma: Gamma = 0.99
    lam: Share = 0.95
    ratio: Ratio = "turn"
    rotate: NonNegativeInt = Field(0, description="One adapter trains at a time, for this many steps")

    def roles(self) -> list[Role]:
        return [*super().roles(), *self.value_roles()]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = comparable_groups(ctx, episodes, least=1)
        advantages = gae_advantages(self, ctx, groups, self.gae(), self.reward_kl, per_token=False)
        examples = policy_examples(self, ctx, groups, advantages)
        roles = sorted({turn.role for episode in episodes for turn in episode.turns} - {FROZEN})
        if self.rotate and roles:
            roles = [roles[ctx.step // self.rotate % len(roles)]]
        for batch in policy_batches(self, ctx, examples, self.clipped(self.ratio)):
            ctx.update(ACTOR, Batch([e for e in batch.examples if e.tokens.learner in roles], batch.loss))
