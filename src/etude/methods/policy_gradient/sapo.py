from pydantic import Field, PositiveFloat

from etude.core.episode import Episode
from etude.credit.baselines import group_relative
from etude.losses.aggregation import Aggregation
from etude.losses.policy_gradient import SoftGate
from etude.methods.context import Context
from etude.methods.fields import CreditRule, DivideByStd
from etude.methods.parts.policy_gradient import PolicyGradient, paid_groups, update_policy, users_credit


class Sapo(PolicyGradient):
    """SAPO: a smooth gate in place of the clip, which closes sooner where the advantage is negative.

    Gao et al., 2025: https://arxiv.org/abs/2511.20347

    With GRPO's z-score `A` and the ratio `r`, a token's loss is `-A * (4 / tau) * sigmoid(tau * (r - 1))`.
    That is averaged within each episode, then over episodes.
    """

    aggregation: Aggregation = "episode-mean"
    tau_positive: PositiveFloat = Field(1.0, description="The gate's temperature for a positive advantage")
    tau_negative: PositiveFloat = Field(1.05, description="The gate's temperature for a negative advantage")
    divide_by_std: DivideByStd = True
    credit: CreditRule = None

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = paid_groups(self, ctx, episodes)
        advantages = users_credit(self.credit, groups) or [
            group_relative(g, self.divide_by_std) for g in groups
        ]
        update_policy(self, ctx, groups, advantages, SoftGate(self.tau_positive, self.tau_negative))
