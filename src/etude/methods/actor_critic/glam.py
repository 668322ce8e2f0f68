from collections.abc import Mapping
from typing import ClassVar

from etude.core.episode import Episode
from etude.core.update import Role
from etude.methods.context import Context
from etude.methods.fields import Bootstrap, Entropy, Gamma, MaxGradNorm, Share
from etude.methods.needs import CHOICES, Need
from etude.methods.parts.actor_critic import GaeSettings, Ratio, gae_advantages
from etude.methods.parts.policy_gradient import ClipSettings, PolicyGradient, comparable_groups, update_policy


class Glam(GaeSettings, ClipSettings, PolicyGradient):
    """GLAM: turn-level PPO on a softmax over the listed actions, each scored by its log-probability.

    Carta et al., 2023: https://arxiv.org/abs/2302.02662

    The ratio and the entropy are those of the list. A turn without choices is ordinary free text.
    `model.choices=sum` holds for evaluation too, and is slower than a trie, since it computes every choice
    over the whole vocabulary.

    Departures: the value head does not share the actor's weights, there is one epoch and not four, and
    rewards are not scaled.
    """

    requirements: ClassVar[tuple[Need, ...]] = (CHOICES,)
    required_config: ClassVar[Mapping[str, object]] = {"model.choices": "sum"}

    gamma: Gamma = 0.99
    lam: Share = 0.99
    bootstrap: Bootstrap = True
    entropy: Entropy = 0.01
    max_grad_norm: MaxGradNorm = 0.5
    ratio: Ratio = "token"

    def roles(self) -> list[Role]:
        return [*super().roles(), *self.value_roles()]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = comparable_groups(ctx, episodes, least=1)
        advantages = gae_advantages(self, ctx, groups, self.gae(), self.reward_kl, per_token=False)
        update_policy(self, ctx, groups, advantages, self.clipped(self.ratio))
