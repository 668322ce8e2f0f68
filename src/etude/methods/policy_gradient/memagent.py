from collections.abc import Mapping
from typing import ClassVar

from pydantic import NonNegativeFloat

from etude.core.episode import Episode
from etude.methods.context import Context
from etude.methods.needs import Need, made_for
from etude.methods.parts.policy_gradient import GroupSettings, PolicyGradient, paid_groups, update_policy

_DOCUMENTS = made_for(
    "documents",
    lambda preflight: "\n\n" in preflight.opening.text,
    "Use env=haystack, or observations whose last paragraph is the question.",
)


class MemAgent(GroupSettings, PolicyGradient):
    """MemAgent: every rewrite of a memory gets its episode's reward against the group. For env=haystack.

    Yu et al., 2025: https://arxiv.org/abs/2507.02259

    `A = R - mean R` for every call of `agent=memory`, under the clip, averaged over all tokens.

    Departures: the memory and the question come after the chunk, so that a group shares nearly all its
    tokens.
    """

    requirements: ClassVar[tuple[Need, ...]] = (_DOCUMENTS,)
    required_config: ClassVar[Mapping[str, object]] = {"agent.name": "memory"}

    kl: NonNegativeFloat = 0.001
    divide_by_std: bool = False

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = paid_groups(self, ctx, episodes)
        update_policy(self, ctx, groups, self.advantages(groups), self.clipped())
