import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import Field, NonNegativeFloat

from etude.agents.verifying import CORRECT, verifies
from etude.core.episode import Episode, Turn, with_turns
from etude.core.update import Role
from etude.methods.context import Context
from etude.methods.parts.actor_critic import GaeSettings, gae_advantages
from etude.methods.parts.policy_gradient import (
    ClipSettings,
    PolicyGradient,
    comparable_groups,
    reshaped,
    update_policy,
)


class Pag(GaeSettings, ClipSettings, PolicyGradient):
    """PAG: one model answers and verifies, and each is paid on its own. A revision also earns its gain.

    Jiang et al., 2025: https://arxiv.org/abs/2506.10406

    It answers again only if its verdict is "wrong". An answer earns 1 if it succeeds, a verdict 1 if it is
    true, and a revision also `alpha` times its gain. No reward flows between them, and answers and verdicts
    are whitened apart.

    Departures: an answer is a whole attempt at the environment, and the verifier sees all but its last
    observation. The verdict is a choice that follows a short critique.
    """

    required_config: ClassVar[Mapping[str, object]] = {"agent.name": "pag"}

    alpha: NonNegativeFloat = Field(1.0, description="The weight of a revision's gain")

    def roles(self) -> list[Role]:
        return [*super().roles(), *self.value_roles()]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        groups = reshaped(comparable_groups(ctx, episodes, least=1), self._paid)
        advantages = gae_advantages(
            self,
            ctx,
            groups,
            self.gae(),
            self.reward_kl,
            per_token=True,
            segments=_segments,
            stratum=verifies,
        )
        update_policy(self, ctx, groups, advantages, self.clipped())

    def _paid(self, episode: Episode) -> Episode:
        successes = [*(episode.steps[end - 1][1].success for end in episode.restarts), episode.success]
        right = list(map(float, successes))
        turns: list[Turn] = []
        for number, segment in enumerate(_segments(episode)):
            attempt = number // 2
            if number % 2:
                pay = float((segment[-1].reply.text == CORRECT) == right[attempt])
            else:
                gain = right[attempt] - right[attempt - 1] if attempt else 0.0
                pay = right[attempt] + self.alpha * gain
            turns += [*(replace(turn, reward=0.0) for turn in segment[:-1]), replace(segment[-1], reward=pay)]
        return with_turns(episode, turns)


def _segments(episode: Episode) -> list[list[Turn]]:
    """Attempts and verifications, in turn."""
    return [list(turns) for _, turns in itertools.groupby(episode.turns, verifies)]
