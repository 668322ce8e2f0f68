import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import NonNegativeFloat

from etude.agents.settings import EXECUTOR, REFLECTOR
from etude.core.env import weighted
from etude.core.episode import Episode, Turn, groups_of, learnable, with_turns
from etude.core.update import Role
from etude.losses.value import BradleyTerry
from etude.methods.context import Context
from etude.methods.fields import ComparedGroupSize, Explore
from etude.methods.parts.actor_critic import GaeSettings, gae_advantages
from etude.methods.parts.policy_gradient import ClipSettings, PolicyGradient, comparable_groups, update_policy
from etude.methods.parts.reward_models import REWARD, ranking


class Retroformer(GaeSettings, ClipSettings, PolicyGradient):
    """Retroformer: PPO on a frozen executor's reflections, against a model of how much each one helps.

    Yao et al., 2023: https://arxiv.org/abs/2308.02151

    A reflection is rated by the next attempt's return less the last one's. The reward model is fitted to
    pairs of reflections on the same failure.

    Departures: the reward model is a head that is fitted at each step, and not once. There is no best-of-n at
    inference.
    """

    required_config: ClassVar[Mapping[str, object]] = {
        "agent.name": "reflexion",
        "agent.speakers": {REFLECTOR: "own", EXECUTOR: "greedy"},
    }

    group_size: ComparedGroupSize = 4
    kl: NonNegativeFloat = 0.02
    explore: Explore = 0.0

    def roles(self) -> list[Role]:
        return [*super().roles(), *self.value_roles(), *self.critic_named(REWARD.role, ("q",)).roles()]

    def learn(self, ctx: Context, episodes: list[Episode]) -> None:
        played = groups_of(episodes)
        rated = [
            [each for e in group for each in reflection_ratings(e, ctx.reward_weights)] for group in played
        ]
        # The executor is greedy, so a group's episodes reflect on the same first failure.
        units = [
            ranking([REWARD.query(a, ctx)], [REWARD.query(b, ctx)])
            for own in rated
            for (a, better), (b, worse) in itertools.product(own, own)
            if better > worse and a.messages == b.messages
        ]
        ctx.metrics["pairs"] = len(units)
        self.critic_named(REWARD.role, ("q",)).train(ctx, units, BradleyTerry())

        reflections = [turn for own in rated for turn, _ in own]
        scores = {
            t.id: score for t, score in zip(reflections, REWARD.of_actions(reflections, ctx), strict=True)
        }
        paid = [
            with_turns(e, [replace(turn, reward=scores[turn.id]) for turn in e.turns if turn.id in scores])
            for group in played
            for e in group
        ]
        groups = comparable_groups(ctx, learnable(paid))
        gae, kl = self.gae(), self.reward_kl
        advantages = gae_advantages(self, ctx, groups, gae, kl, per_token=True, segments=_each_alone)
        update_policy(self, ctx, groups, advantages, self.clipped())


def _each_alone(episode: Episode) -> list[list[Turn]]:
    return [[turn] for turn in episode.turns]


def reflection_ratings(episode: Episode, weights: Mapping[str, float]) -> list[tuple[Turn, float]]:
    """Each reflection, with the return of the attempt after it less that of the one before."""
    paid = [weighted(step, weights) for _, step in episode.steps]
    earned = [sum(paid[a:b]) for a, b in itertools.pairwise([0, *episode.restarts, len(paid)])]
    reflections = [turn for turn in episode.turns if turn.speaker == REFLECTOR]
    return [(turn, b - a) for turn, (a, b) in zip(reflections, itertools.pairwise(earned), strict=False)]
