from pydantic import Field, PositiveFloat

from etude.core.episode import Episode
from etude.credit.baselines import group_relative
from etude.losses.policy_gradient import ClippedWeight
from etude.methods.context import Context
from etude.methods.fields import CreditRule, DivideByStd
from etude.methods.parts.policy_gradient import PolicyGradient, paid_groups, update_policy, users_credit


class Cispo(PolicyGradient):
    """CISPO: clips each token's importance weight and not its update, so that no token loses its gradient.

    MiniMax, 2025: https://arxiv.org/abs/2506.13585

    With GRPO's z-score `A` and the ratio `r`, the loss is `-stop_gradient(min(r, 1 + clip_high)) * A * log
    p`, averaged over all tokens. There is no lower clip and no KL term.

    Departures: the paper gives no value for the upper clip, and also takes DAPO's dynamic sampling and length
    penalty.
    """

    clip_high: PositiveFloat = Field(4.0, description="The importance weight is at most 1 plus this")
    divide_by_std: DivideByStd = True
    credit: CreditRule = None

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = paid_groups(self, ctx, episodes)
        advantages = users_credit(self.credit, groups) or [
            group_relative(g, self.divide_by_std) for g in groups
        ]
        update_policy(self, ctx, groups, advantages, ClippedWeight(self.clip_high))
